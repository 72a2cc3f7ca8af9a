// Shows the view that the address names, as in "#/halt/ID" or "#/halts?q=lava".
import { fill, h } from "lib/dom.js";

export const address = (page, id) => `#/${page}/${encodeURIComponent(id)}`;

let shown = null;

/**
 * `pages` maps the address's first part to a function from its id and its query to a view, which is
 * {element, title}. "" is the start page.
 */
export function openView(main, pages) {
  const [path, query = ""] = location.hash.split("?");
  const [page = "", ...id] = path.split("/").slice(1);
  // A new entry of the history notes where it was opened from. One that is visited again keeps its note.
  if (!history.state) history.replaceState({ from: shown }, "");
  const make = pages[Object.hasOwn(pages, page) ? page : ""];
  const view = make(decoded(id.join("/")), Object.fromEntries(new URLSearchParams(query)));
  shown = { href: location.hash || "#/", title: view.title };
  fill(main, view.element);
  scrollTo(0, 0);
  return view;
}

/** Writes a view's filter to the address, without opening the view again. */
export function keepInAddress(query) {
  const given = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value)));
  shown.href = (location.hash.split("?")[0] || "#/") + (given && `?${given}`);
  history.replaceState(history.state, "", shown.href);
}

/** Leads to the view that this one was opened from, with its filter. */
export function backLink(startTitle) {
  const from = history.state.from;
  const onclick = (event) => from && (event.preventDefault(), history.back());
  return h("a.back", { href: from?.href ?? "#/", onclick }, `← ${from?.title ?? startTitle}`);
}

/** Puts the keyboard, and a screen reader, at the top of the view. */
export const focusHeading = () => document.querySelector("main h1")?.focus({ preventScroll: true });

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}
