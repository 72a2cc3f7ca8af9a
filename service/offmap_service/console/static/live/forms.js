// What an operator can decide: to halt, to clear, to correct an outcome, and to dismiss a lost agent.
import { fill, h } from "lib/dom.js";
import { count, listOf, moment } from "lib/format.js";
import { notice } from "lib/parts.js";
import { address } from "lib/router.js";
import { ask, request } from "live/api.js";
import { openForm } from "live/dialog.js";
import { FLEET, OUTCOMES, explanation } from "live/wording.js";

const named = (agent) => (agent === FLEET ? "the fleet" : agent);

/** Leads to the halt's page, which says who has really stopped. */
export function askToHalt(agent, known = true) {
  const fleet = agent === FLEET;
  const effect = fleet
    ? "Every agent stops, also those that connect later, until this halt is cleared."
    : "It stops before its next action, and stays stopped until this halt is cleared.";
  const unknown = "No agent has this name now, so nothing will stop. The halt holds one that connects under it later.";

  async function send(fields) {
    const response = await request("v1/halts", { body: { ...fields, agent } });
    const { id } = await response.json();
    if (response.status === 202) return "The store is down, so agents on other replicas have not been told yet.";
    location.hash = address("halt", id);
  }

  openForm({
    title: fleet ? "Halt the whole fleet" : `Halt ${agent}`,
    text: known ? effect : notice("warning", unknown),
    submit: h("button.destructive", fleet ? "Halt all" : "Halt"),
    unanswered: `Treat ${named(agent)} as still moving, and use the hardware stop if there is danger.`,
    send,
  });
}

/** Clears exactly these halts: one that arrives while the form is open stays in force. */
export function askToClear(halts) {
  const ids = halts.map((halt) => halt.id);
  const text = h(".effect", h("p", "Checking what this would release…"));
  ask("console/releases", { body: { ids } }).then(
    (release) => fill(text, effectOfClearing(release)),
    (error) => fill(text, notice("warning", `What this would release is not known: ${error.message}.`)),
  );

  async function send(fields) {
    const cleared = await ask("v1/halts/clear", { body: { ...fields, ids } });
    const others = cleared.filter((halt) => halt.cleared_by !== fields.by);
    if (!others.length) return null;
    const [{ agent, cleared_by, cleared_time }] = others;
    const more = others.length > 1 ? `, and ${count(others.length - 1, "more halt")} had been cleared too` : "";
    return `${cleared_by} had already cleared the halt of ${named(agent)} on ${moment(cleared_time)}${more}. That entry stands.`;
  }

  openForm({
    title: halts.length === 1 ? `Clear the halt of ${named(halts[0].agent)}` : `Clear ${count(halts.length, "halt")}`,
    text,
    extra: halts.some((halt) => halt.cause !== "operator") && outcomeChoice(OUTCOMES),
    submit: h("button.primary", "Clear"),
    send,
  });
}

function effectOfClearing({ fleet, released, held, held_count, holders, holder_count }) {
  const who = fleet ? `every ${held_count ? "other " : ""}agent` : listOf(released);
  const reasons = holders.map((halt) => h("li", h("b", `${named(halt.agent)}: `), explanation(halt)[0]));
  const more = holder_count > holders.length && h("li", `and ${count(holder_count - holders.length, "more halt")}`);
  const stays = `${listOf(held.map(named), held_count)} will stay halted, by:`;
  return [
    held_count > 0 && h(".notice.warning", h("p", `After this, ${stays}`), h("ul", reasons, more)),
    who && h("p", `This permits ${who} to restart. Make sure that it is safe to move.`),
    !who && !held_count && h("p", "Somebody has cleared this already."),
  ];
}

export function askToCorrect(halt) {
  const path = `v1/halts/${encodeURIComponent(halt.id)}/outcome`;
  openForm({
    title: `Correct the outcome for ${named(halt.agent)}`,
    text: "The earlier outcome stays in the halt's history.",
    extra: outcomeChoice({ ...OUTCOMES, "": "Unknown" }, halt.outcome ?? ""),
    submit: h("button.primary", "Correct"),
    send: async (fields) => void (await request(path, { body: { ...fields, outcome: fields.outcome || null } })),
  });
}

export function askToDismiss(agent) {
  openForm({
    title: `Dismiss ${agent}`,
    text: "It leaves the fleet's list. This does not stop it, and clears no halt: first make sure that it is not moving.",
    submit: h("button.primary", "Dismiss"),
    send: async (fields) => void (await request("v1/agents/dismiss", { body: { ...fields, agents: [agent] } })),
  });
}

function outcomeChoice(options, chosen) {
  const option = ([value, text]) =>
    h("label", h("input", { type: "radio", name: "outcome", value, checked: value === chosen }), text);
  return h("fieldset", h("legend", "Had something really changed?"), Object.entries(options).map(option));
}
