// A list of halts, in which those in force can be picked and cleared together.
import { h, setText } from "lib/dom.js";
import { clock, count, date, labelTexts, moment } from "lib/format.js";
import { button, tags } from "lib/parts.js";
import { address } from "lib/router.js";
import { PAGE_ROWS, table } from "lib/table.js";
import { askToClear } from "live/forms.js";
import { explanation, haltBadge, whom } from "live/wording.js";

/** Only halts that the list holds can be picked: one that a filter takes out is no longer picked. */
export function haltTable(label) {
  let [halts, picked, limit] = [[], new Set(), PAGE_ROWS];
  const inForce = () => halts.filter((halt) => halt.active);
  const all = h("input", { type: "checkbox", onchange: () => pick(inForce(), all.checked) });
  const allText = h("span");
  const clear = button("", () => askToClear(halts.filter((halt) => picked.has(halt.id))), "primary");
  const tools = h(".picking", { hidden: true }, h("label", all, allText), clear);
  const rows = table({
    label,
    columns: [{ title: h("span.unseen", "Pick"), kind: "pick", value: pickable, cell: checkbox }, ...COLUMNS],
    key: (halt) => halt.id,
    onmore: () => ((limit += PAGE_ROWS), show(halts)),
  });

  function pickable({ id, agent, active }) {
    return active && { id, agent, checked: picked.has(id) };
  }

  function checkbox(halt) {
    if (!halt) return null;
    const onchange = ({ target }) => pick([halt], target.checked);
    const name = `Pick ${whom(halt.agent)}`;
    return h("label", h("input", { type: "checkbox", checked: halt.checked, "aria-label": name, onchange }));
  }

  function pick(some, wanted) {
    for (const { id } of some) wanted ? picked.add(id) : picked.delete(id);
    show(halts);
  }

  function show(newHalts) {
    halts = newHalts;
    const ids = inForce().map((halt) => halt.id);
    picked = new Set(ids.filter((id) => picked.has(id)));
    rows.show(halts.slice(0, limit), halts.length);
    tools.hidden = !ids.length;
    all.checked = picked.size === ids.length;
    all.indeterminate = picked.size > 0 && !all.checked;
    clear.disabled = !picked.size;
    setText(allText, `Pick ${ids.length > 1 ? "all" : "the"} ${ids.length} in force listed here`);
    setText(clear, picked.size ? `Clear ${count(picked.size, "picked halt")}…` : "Clear picked halts…");
  }

  return { element: h(".halts", tools, rows.element), show };
}

const COLUMNS = [
  {
    title: "Agent",
    kind: "name",
    value: (halt) => [halt.id, whom(halt.agent), labelTexts(halt.labels)],
    cell: ([id, name, labels]) => [h("a", { href: address("halt", id) }, name), " ", tags(labels)],
  },
  { title: "What happened", kind: "what", value: explanation, cell: ([what, detail]) => [what, h("p.hint", detail)] },
  {
    title: "Raised",
    kind: "when dim",
    value: (halt) => halt.time,
    cell: (time) => [h("span", date(time)), " ", h("span", clock(time))],
  },
  { title: "State", kind: "state", value: (halt) => halt, cell: stateCell },
];

function stateCell(halt) {
  const { active, cleared_by, cleared_time, cleared_reason } = halt;
  return [haltBadge(halt), !active && h("p.hint", `by ${cleared_by}, ${moment(cleared_time)}: ${cleared_reason}`)];
}
