// How the states of agents and halts are named.
import { badge } from "lib/parts.js";

export const FLEET = "*";
export const OUTCOMES = { real: "Real change", false: "False alarm" };

const STATUSES = {
  unconfirmed: ["alarm", "Stop not confirmed"],
  lost: ["alarm", "Lost"],
  halted: ["danger", "Stopped"],
  would_halt: ["warning", "Would halt"],
  warning: ["warning", "Warning"],
  silent: ["quiet", "Silent"],
  cleared: ["accent", "Cleared"],
  ok: ["good", "Running"],
  absent: ["warning", "No such agent"],
};

export const statusBadge = (status) => badge(...(STATUSES[status] ?? ["quiet", status]));
export const whom = (agent) => (agent === FLEET ? "The whole fleet" : agent);

/** An operator's halt of a name that no replica knows, which is likely to be a typing error. */
export const stoppedNothing = ({ active, confirmed, presence, cause, model }) =>
  active && !confirmed && presence === "absent" && cause === "operator" && model == null;

export function haltBadge(halt) {
  if (halt.active) return statusBadge(stoppedNothing(halt) ? "absent" : halt.confirmed ? "halted" : "unconfirmed");
  return badge("quiet", halt.outcome ? `Cleared: ${OUTCOMES[halt.outcome].toLowerCase()}` : "Cleared");
}

/** What happened in one sentence, and then the halt's own reason if that is too technical to lead with. */
export function explanation({ cause, reason, by, finding }) {
  if (cause === "operator") return [`Halted by ${by}: ${reason}`];
  if (cause === "unreachable") return ["The agent and the service lost contact", reason];
  if (cause === "invalid") return [`A step could not be checked: ${reason}`];
  return finding ? [reason] : ["The agent saw something that its model did not expect", reason];
}
