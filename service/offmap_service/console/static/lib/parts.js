// Small pieces that several views share.
import { h } from "lib/dom.js";

export const brand = () => h("a.brand", { href: "#/" }, "offmap");
export const heading = (...text) => h("h1", { tabindex: -1 }, text);
export const badge = (tone, text) => h(`span.badge.${tone}`, text);
export const notice = (tone, ...text) => h(`p.notice.${tone}`, text);
export const empty = (title, ...text) => h(".empty", h("h3", title), h("p", text));
export const tags = (texts) => texts.map((text) => h("span.tag", text));
export const button = (text, onclick, kind = "plain") => h(`button.${kind}`, { type: "button", onclick }, text);

export const checkNext = (advice) => advice && h("p.advice", h("b", "Check next"), h("span", advice));

/** Pairs of a term and its value. Those without a value are left out. */
export function facts(pairs) {
  const given = pairs.filter(([, value]) => value != null && value !== false && value !== "");
  return h(
    "dl.facts",
    given.map(([term, value]) => h("div", h("dt", term), h("dd", value))),
  );
}

/** Buttons of which one is pressed. `options` maps each value to its label. */
export function choice(label, options, chosen, onchoose) {
  const buttons = Object.entries(options).map(([value, text]) =>
    h("button", { type: "button", value, "aria-pressed": String(value === chosen), onclick: choose }, text),
  );
  function choose({ currentTarget }) {
    for (const each of buttons) each.setAttribute("aria-pressed", each === currentTarget);
    onchoose(currentTarget.value);
  }
  return h(".choice", { role: "group", "aria-label": label }, buttons);
}

export const searchBox = (label, value, onsearch) =>
  h("input.search", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    value,
    oninput: (event) => onsearch(event.target.value),
  });

/** Whether each word of `query` occurs in one of `texts`. */
export function matches(query, texts) {
  const haystack = texts.join("\n").toLowerCase();
  const words = query.toLowerCase().split(/\s+/);
  return words.every((word) => haystack.includes(word));
}
