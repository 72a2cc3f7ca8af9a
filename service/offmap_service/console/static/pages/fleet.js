// The start page: what needs a decision, every agent, and the false-halt rates. The service filters and sorts.
import { h, refill, setText } from "lib/dom.js";
import { ago, count, labelTexts, percent } from "lib/format.js";
import { badge, choice, empty, facts, heading, searchBox, tags } from "lib/parts.js";
import { address, keepInAddress } from "lib/router.js";
import { PAGE_ROWS, table } from "lib/table.js";
import { ask } from "live/api.js";
import { loader, refresh } from "live/feed.js";
import { statusBadge } from "live/wording.js";
import { attentionList } from "pages/attention.js";
import { sparkHeights, sparkline } from "pages/sparkline.js";

const FILTERS = { all: "All", halted: "Halted", attention: "Attention", running: "Running" };
const RATES_STALE_SECONDS = 15;

const COLUMNS = [
  { title: "Status", kind: "status", sort: "status", value: (a) => a.status, cell: statusBadge },
  {
    title: "Agent",
    kind: "name",
    sort: "id",
    value: (a) => [a.id, ...(a.shadow ? ["shadow"] : []), ...labelTexts(a.labels)],
    cell: ([id, ...texts]) => [h("a", { href: address("agent", id) }, id), " ", tags(texts)],
  },
  { title: "Model", kind: "wide dim", sort: "model", value: (a) => a.model ?? "–" },
  {
    title: "Nearness to a halt",
    kind: "wide recent",
    sort: "nearness",
    descending: true,
    value: (a) => [sparkHeights(a.recent), percent(a.nearness)],
    cell: ([heights, now]) => h("div", sparkline(heights), h("span.number", now)),
  },
  { title: "Recent peak", kind: "number peak", sort: "peak", descending: true, value: (a) => percent(a.nearness_peak) },
  {
    title: "Last seen",
    kind: "wide number dim",
    sort: "idle",
    descending: true,
    value: (a) => (a.idle == null ? "offline" : ago(a.idle)),
  },
];

export function fleetView(_, given) {
  const column = COLUMNS.find(({ sort }) => sort === given.sort);
  const chosen = {
    show: given.show in FILTERS ? given.show : null,
    q: given.q,
    sort: column?.sort,
    descending: given.descending === "true",
  };
  let limit = PAGE_ROWS;
  const [title, nothing, attention, rates] = [heading("Fleet"), h("div"), attentionList(), falseHaltRates()];
  const agents = table({
    label: "Agents",
    columns: COLUMNS,
    key: (agent) => agent.id,
    order: { sort: chosen.sort ?? "status", descending: chosen.descending },
    onsort: choose,
    onmore: () => ((limit += PAGE_ROWS), refresh()),
  });
  const options = Object.fromEntries(Object.entries(FILTERS).map(([name, text]) => [name, [text, h("b")]]));
  const controls = h(
    "header",
    choice("Show", options, chosen.show ?? "all", (show) => choose({ show })),
    searchBox("Filter by name, model or label", chosen.q, (q) => choose({ q })),
  );
  const card = h("section.card.flush", { hidden: true }, controls, agents.element, nothing);

  function choose(change) {
    keepInAddress(Object.assign(chosen, change));
    refresh();
  }

  function update(fleet) {
    setText(title, headline(fleet));
    attention.show(fleet);
    for (const name in FILTERS) setText(options[name][1], String(fleet.matching[name]));
    agents.show(fleet.agents, fleet.matching[chosen.show ?? "all"]);
    [card.hidden, controls.hidden, nothing.hidden] = [false, !fleet.counts.all, fleet.agents.length > 0];
    refill(nothing, fleet.counts.all > 0, (any) => (any ? empty("No agent matches") : howToConnect()));
    rates.load(`${fleet.revision} ${Math.floor(fleet.time / RATES_STALE_SECONDS)}`);
  }

  return {
    element: [h("header.page", title), attention.element, card, rates.element],
    title: "Fleet",
    query: () => ({ ...chosen, limit, incidents: true }),
    update,
  };
}

function headline({ counts, fleet_halted, fleet_confirmed }) {
  const { all, halted, unconfirmed, lost, running } = counts;
  const waiting = `${count(unconfirmed, "agent")} ${unconfirmed === 1 ? "has" : "have"} not confirmed the stop`;
  if (fleet_halted && unconfirmed) return `Fleet halt: ${waiting}`;
  if (fleet_halted) return fleet_confirmed ? "The whole fleet is halted" : "Fleet halt: the stop is not confirmed";
  if (!all) return "No agents are connected";
  const troubles = [unconfirmed && `${unconfirmed} not confirmed`, lost && `${lost} lost`].filter(Boolean);
  if (halted) return [`${halted} of ${count(all, "agent")} halted`, ...troubles].join(", ");
  if (lost) return `${lost} of ${count(all, "agent")} lost`;
  return running === all ? `${count(all, "agent")} running` : `${running} of ${count(all, "agent")} running`;
}

function howToConnect() {
  const url = new URL(".", location).href.replace(/\/$/, "");
  const code = `env = offmap.Monitored(env, "${url}", agent="arm-1", on_halt=stop_motors)`;
  return empty("Connect an agent", "Wrap its environment, and it appears here at its first reset.", h("code", code));
}

function falseHaltRates() {
  const list = h(".card.rates");
  const element = h("section", { hidden: true }, h("h2", "False halts"), list);

  function onanswer(models) {
    const budgeted = models.filter((model) => model.budget && model.steps > 0);
    element.hidden = !budgeted.length;
    refill(list, budgeted, () => budgeted.map(rate));
  }

  const onerror = (error) => refill(list, error.message, (message) => h("p.hint", `Not known for now: ${message}.`));
  return { element, load: loader({ load: () => ask("v1/false-halts"), onanswer, onerror }) };
}

function rate({ model, budget, measured, over_budget, unmarked_halts }) {
  const href = `#/halts?${new URLSearchParams({ outcome: "none", cause: "novelty", model })}`;
  return facts([
    ["Model", model],
    ["Measured", [measured, " ", over_budget && badge("alarm", "Over budget")]],
    ["Budget", budget],
    ["Not counted", unmarked_halts > 0 && h("a", { href }, `${count(unmarked_halts, "halt")} without an outcome`)],
  ]);
}
