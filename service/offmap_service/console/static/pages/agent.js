// One agent: its state, its live scores, and every halt that has held it.
import { nearnessChart, surpriseChart } from "evidence/traces.js";
import { h, refill, setText } from "lib/dom.js";
import { ago, labelTexts, moment, percent } from "lib/format.js";
import { button, facts, heading, notice, tags } from "lib/parts.js";
import { backLink } from "lib/router.js";
import { ask, withQuery } from "live/api.js";
import { loader } from "live/feed.js";
import { askToDismiss, askToHalt } from "live/forms.js";
import { statusBadge } from "live/wording.js";
import { didYouMean } from "pages/halt_notices.js";
import { haltTable } from "pages/halt_table.js";

const HALTS_LISTED = 20;

export function agentView(id) {
  const [summary, actions, charts, history] = [h(".summary"), h(".actions"), liveCharts(id), haltHistory(id)];

  function update({ agents: [agent], revision, time }) {
    const known = agent != null && agent.status !== "absent";
    refill(summary, agent ?? null, () => (known ? describe(agent) : unknown(id)));
    refill(actions, [known, agent?.status === "lost"], ([, lost]) => [
      lost && button("Dismiss…", () => askToDismiss(id)),
      button("Halt this agent…", () => askToHalt(id, known), "outline"),
    ]);
    charts.update(agent, time);
    history.load(revision);
  }

  return {
    element: [backLink("Fleet"), h("header.page", heading(id), actions), summary, charts.element, history.element],
    title: id,
    query: () => ({ agent: id, limit: 1 }),
    update,
  };
}

const unknown = (id) => notice("warning", "No agent of this name is connected.", didYouMean(id));

function describe({ status, shadow, model, labels, idle, last_seen, step, nearness_peak }) {
  const lost = status === "lost";
  const warning = `It went away without closing its connection, and was last seen ${lost && moment(last_seen)}. `;
  return [
    lost && notice("danger", warning, "Nothing is checking it: make sure that it is not moving."),
    facts([
      ["Status", statusBadge(status)],
      ["Mode", shadow && "Shadow: novelty does not halt it"],
      ["Model", model],
      ["Last seen", idle == null ? "offline" : ago(idle)],
      ["Step", step],
      ["Peak nearness, last minute", nearness_peak != null && percent(nearness_peak)],
      ["Labels", Object.keys(labels).length > 0 && tags(labelTexts(labels))],
    ]),
  ];
}

function liveCharts(id) {
  const [nearness, surprise] = [nearnessChart({ unit: "clock" }), surpriseChart({ unit: "clock" })];
  const scores = h("details", h("summary", "Scores"), surprise.element);
  const [card, remark] = [h("section.card.tall", { hidden: true }, nearness.element, scores), h("p.hint")];

  function onanswer(trace) {
    for (const each of [nearness, surprise]) each.show({ ...trace, x: trace.time, steps: trace.step });
    scores.hidden = surprise.element.hidden;
    card.hidden = nearness.element.hidden && scores.hidden;
    setText(remark, "");
  }

  const onerror = (error) => setText(remark, `The chart is not up to date: ${error.message}.`);
  const load = loader({ load: () => ask(`v1/agents/${encodeURIComponent(id)}/trace`), onanswer, onerror });

  /** Only the agent's own replica has its steps. Behind a load balancer, a later poll reaches it. */
  function update(agent, time) {
    const connected = agent?.idle != null && agent.status !== "lost";
    if (connected && agent.here) load(time);
    else if (connected) setText(remark, card.hidden ? `Its chart is on replica ${agent.replica}.` : "");
    else setText(remark, card.hidden ? "" : "The chart shows its last steps before it went away.");
  }

  return { element: [card, remark], update };
}

function haltHistory(id) {
  const [list, failure] = [haltTable("Halts of this agent"), h("p.failure")];
  const query = { agent: id, with_fleet: true };
  const all = h("a", { href: withQuery("#/halts", query) });
  const element = h("section.card.flush", { hidden: true }, h("header", h("h2", "Halts"), failure, all), list.element);
  const search = (more) => ask(withQuery("v1/halts/search", { ...query, ...more }));

  /** Those in force are asked for apart, so that newer ones cannot push them off the list. */
  function onanswer([inForce, cleared]) {
    const [halts, total] = [[...inForce.halts, ...cleared.halts], inForce.total + cleared.total];
    list.show(halts);
    element.hidden = !total;
    setText(all, total > halts.length ? `All ${total.toLocaleString("en")} →` : "");
    setText(failure, "");
  }

  function onerror(error) {
    element.hidden = false;
    setText(failure, `They cannot be listed: ${error.message}.`);
  }

  const load = () => Promise.all([search({ active: true }), search({ active: false, limit: HALTS_LISTED })]);
  return { element, load: loader({ load, onanswer, onerror }) };
}
