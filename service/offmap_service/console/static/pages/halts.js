// Every stored halt. The service searches and pages them, and the filter is kept in the address.
import { h, refill, setText } from "lib/dom.js";
import { count } from "lib/format.js";
import { button, choice, empty, heading, searchBox } from "lib/parts.js";
import { keepInAddress } from "lib/router.js";
import { ask, withQuery } from "live/api.js";
import { loader } from "live/feed.js";
import { OUTCOMES } from "live/wording.js";
import { haltTable } from "pages/halt_table.js";

const STATES = { "": "All", true: "In force", false: "Cleared" };
const CAUSES = { novelty: "Novelty", operator: "Operator", unreachable: "Lost contact", invalid: "Invalid step" };

export function haltsView(_, filter) {
  const [list, total, pages, nothing] = [haltTable("Halts"), h("p.hint.total"), h("footer.pages"), h("div")];
  let revision = null;
  const load = loader({ load: () => ask(withQuery("v1/halts/search", filter)), onanswer, onerror });
  const reload = () => load(JSON.stringify([revision, filter]));

  function choose(change) {
    keepInAddress(Object.assign(filter, { cursor: null }, change));
    reload();
  }

  function onanswer({ halts, total: found, next }) {
    list.show(halts);
    setText(total, halts.length < found ? `${halts.length} of ${count(found, "halt")}` : count(found, "halt"));
    const filtered = Object.values(filter).some(Boolean);
    refill(nothing, [halts.length > 0, filtered], ([any]) => !any && noHalts(filtered));
    refill(pages, [filter.cursor, next], () =>
      [filter.cursor && button("← Newest", () => turnTo(null)), next && button("Older →", () => turnTo(next))].filter(
        Boolean,
      ),
    );
  }

  function turnTo(cursor) {
    choose({ cursor });
    title.focus();
  }

  function onerror(error) {
    list.show([]);
    setText(total, "");
    refill(pages, null, () => null);
    refill(nothing, error.message, (message) => empty("The halts cannot be listed", message));
  }

  const title = heading("Halts");
  const controls = h(
    "header",
    choice("State", STATES, filter.active ?? "", (active) => choose({ active })),
    searchBox("Search by id, reason, label or person", filter.q, (q) => choose({ q })),
  );
  return {
    element: [
      h("header.page", title, total),
      h("section.card.flush", controls, moreFilters(filter, choose), list.element, nothing, pages),
    ],
    title: "Halts",
    update: (fleet) => ((revision = fleet.revision), reload()),
  };
}

const noHalts = (filtered) =>
  filtered ? empty("No halt matches") : empty("No halts yet", "When an agent is stopped, the evidence appears here.");

function moreFilters(filter, choose) {
  const field = (label, name, control, read = (value) => value) => {
    control.addEventListener("input", () => choose({ [name]: control.value && read(control.value) }));
    return h("label.field", label, control);
  };
  const text = (label, name) => field(label, name, h("input", { value: filter[name], placeholder: "Any" }));
  const menu = (label, name, options) => {
    const option = ([value, words]) => h("option", { value, selected: value === filter[name] }, words);
    return field(label, name, h("select", Object.entries({ "": "Any", ...options }).map(option)));
  };
  const time = (label, name) => {
    const input = h("input", { type: "datetime-local", value: localTime(filter[name]) });
    return field(label, name, input, (value) => Date.parse(value) / 1000);
  };
  const used = ["agent", "model", "cause", "outcome", "since", "until"].some((name) => filter[name]);
  return h(
    "details.filters",
    { open: used || innerWidth > 720 },
    h("summary", "More filters"),
    h(
      "div",
      text("Agent", "agent"),
      text("Model", "model"),
      menu("Cause", "cause", CAUSES),
      menu("Outcome", "outcome", { ...OUTCOMES, none: "Not marked" }),
      time("From", "since"),
      time("Until", "until"),
    ),
  );
}

/** As a datetime-local input takes it. */
function localTime(seconds) {
  const time = new Date(seconds * 1000);
  return new Date(time - time.getTimezoneOffset() * 60_000).toJSON()?.slice(0, 16);
}
