// Charts of one joint or sensor. `trace` is {x, steps}, and `axes` are settings of the chart.
import { chart } from "lib/chart.js";

const LINES = [
  { label: "commanded", tone: "muted" },
  { label: "expected", tone: "warning", dashed: true },
  { label: "good attempts", tone: "good", dashed: true },
  { label: "its level", tone: "good", dashed: true },
  { label: "measured", tone: "accent" },
  { label: "error", tone: "danger" },
];

/** A robot's steps are charted in seconds from the halt. */
export function timeline({ steps, seconds, halt_step }) {
  const x = seconds ?? steps;
  return { trace: { steps, x }, axes: { unit: seconds ? "seconds" : "step", halt: x[steps.indexOf(halt_step)] } };
}

export function featureChart(feature, { x, steps }, axes) {
  const lines = LINES.filter(({ label }) => feature[label]);
  const drawn = chart({ title: feature.name, lines, ...axes });
  drawn.show({ x, steps, values: lines.map(({ label }) => feature[label]) });
  return drawn;
}

/** A joint's travel is often a hundred times its error, which then cannot be seen beside it. */
export function errorChart({ name, measured, expected }, trace, axes) {
  const error = measured.map((value, i) => (value == null || expected[i] == null ? null : value - expected[i]));
  const drawn = featureChart({ name: `${name}: measured minus expected`, error }, trace, axes);
  drawn.element.classList.add("error");
  return drawn;
}
