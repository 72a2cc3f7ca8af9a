// What is true of a halt now: who has stopped, who cleared it, and what else holds its agent.
import { fill, h } from "lib/dom.js";
import { count, moment } from "lib/format.js";
import { notice } from "lib/parts.js";
import { address } from "lib/router.js";
import { ask, withQuery } from "live/api.js";
import { FLEET, OUTCOMES, explanation, stoppedNothing, whom } from "live/wording.js";

const NAMES_LISTED = 50;
const NOT_EVERY_REPLICA = "Not every replica has been heard from, so other agents may still be moving.";
const NO_AGENT = "No agent that this replica knows of is connected. One that connects will be halted.";

export const haltNotices = (halt) => [
  halt.active ? confirmation(halt) : history(halt),
  halt.held_by_count > 0 && otherHalts(halt),
];

function agentLinks(agents) {
  const links = agents.slice(0, NAMES_LISTED).map((agent) => h("a", { href: address("agent", agent) }, agent));
  const rest = agents.length - links.length;
  return [links.map((link, index) => [index > 0 && ", ", link]), rest > 0 && ` and ${rest} more`];
}

export function didYouMean(agent) {
  const element = h("span");
  ask(withQuery("console/similar", { agent })).then(
    (similar) => similar.length > 0 && fill(element, " Did you mean ", agentLinks(similar), "?"),
    // The notice is true without the hint.
    () => {},
  );
  return element;
}

function confirmation(halt) {
  const { agent, confirmed, unconfirmed, stopped, presence } = halt;
  if (stoppedNothing(halt))
    return notice("danger", h("b", `No agent is named ${agent}, so nothing was stopped.`), didYouMean(agent));
  if (agent !== FLEET) {
    const why =
      presence === "connected" ? "has not confirmed the stop" : "is out of contact, and never confirmed the stop";
    return !confirmed && notice("danger", h("b", `${agent} ${why}.`), " Treat the machine as still moving.");
  }
  return [
    !confirmed && !unconfirmed.length && notice("warning", stopped.length ? NOT_EVERY_REPLICA : NO_AGENT),
    unconfirmed.length > 0 &&
      notice(
        "danger.unconfirmed",
        h("b", `Not confirmed by ${count(unconfirmed.length, "agent")}, which may still be moving: `),
        agentLinks(unconfirmed),
      ),
    stopped.length > 0 &&
      notice("quiet.stopped", h("b", `Confirmed by ${count(stopped.length, "agent")}: `), agentLinks(stopped)),
  ];
}

const mark = (outcome) => OUTCOMES[outcome]?.toLowerCase() ?? "unknown";

function history({ cleared_by, cleared_time, cleared_reason, outcome, corrections }) {
  const first = corrections.length ? corrections[0].previous : outcome;
  const entry = (what, by, time, reason) => h("li", h("b", `${what} by ${by}`), ` on ${moment(time)}: ${reason}`);
  return h(
    "ul.notice.good.history",
    entry(first ? `Cleared as a ${mark(first)}` : "Cleared", cleared_by, cleared_time, cleared_reason),
    corrections.map(({ outcome, by, time, reason }) => entry(`Corrected to ${mark(outcome)}`, by, time, reason)),
  );
}

function otherHalts({ agent, active, held_by, held_by_count }) {
  const lead = agent === FLEET ? "Other halts in force:" : `${agent} is ${active ? "also" : "still"} held by:`;
  // These come without their finding, which their reason words.
  const what = (other) => (other.cause === "novelty" ? other.reason : explanation(other)[0]);
  const item = (other) => h("li", h("a", { href: address("halt", other.id) }, `${whom(other.agent)}: ${what(other)}`));
  const rest = held_by_count - held_by.length;
  return h(".notice.warning.held", h("b", lead), h("ul", held_by.map(item), rest > 0 && h("li", `and ${rest} more`)));
}
