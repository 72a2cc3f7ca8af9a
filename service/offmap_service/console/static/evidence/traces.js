// Charts of an agent's scores. A trace is {steps, x?, nearness?, kl?, kl_bound?}.
import { chart } from "lib/chart.js";
import { percent } from "lib/format.js";

const hasValues = (values) => values?.some((value) => value != null);

/** Hidden for a model that is not calibrated. */
export function nearnessChart(settings) {
  const drawn = chart({
    title: "Nearness to a halt",
    hint: "The agent is halted at 100%",
    lines: [
      { label: "nearness", tone: "accent", filled: true },
      { label: "halts at", tone: "danger", dashed: true },
    ],
    range: (_, least, most) => [0, Math.max(most, 1) * 1.1],
    format: percent,
    ...settings,
  });

  function show({ steps, x = steps, nearness }) {
    drawn.element.hidden = !hasValues(nearness);
    if (nearness) drawn.show({ x, steps, values: [nearness, steps.map(() => 1)] });
  }

  return { ...drawn, show };
}

/** Hidden for a model that has no latent state. */
export function surpriseChart(settings) {
  const drawn = chart({
    title: "Latent surprise",
    hint: "How far each step was from the prediction, in nats",
    lines: [
      { label: "kl", tone: "accent" },
      { label: "kl_bound", tone: "warning", dashed: true },
    ],
    range: (_, least, most) => [Math.min(0, least * 1.1), Math.max(most * 1.1, 1e-3)],
    ...settings,
  });

  function show({ steps, x = steps, kl, kl_bound }) {
    // At a reset there is no prediction to be surprised by. The gap also shows where episodes begin.
    const predicted = (values) => steps.map((step, index) => (step === 0 ? null : (values?.[index] ?? null)));
    drawn.element.hidden = !hasValues(kl);
    drawn.show({ x, steps, values: [predicted(kl), predicted(kl_bound)] });
  }

  return { ...drawn, show };
}
