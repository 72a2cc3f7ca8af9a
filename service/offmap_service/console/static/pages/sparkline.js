// An agent's recent nearness to a halt, in a table cell. The top edge is a halt.

const SPARK = { width: 120, height: 22, steps: 30 };

function shape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/** Whole pixels, so that a change too small to see draws nothing again. */
export const sparkHeights = (values) => values.map((value) => Math.round(SPARK.height * Math.min(1, value ?? 0)));

export function sparkline(heights) {
  const { width, height, steps } = SPARK;
  const pitch = width / steps;
  const bars = heights.map(
    (bar, i) => `M${width - (heights.length - i - 0.5) * pitch} ${height}v${-Math.max(bar, 1.5)}`,
  );
  const svg = shape("svg", { class: "spark", viewBox: `0 0 ${width} ${height}`, "aria-hidden": true });
  svg.append(shape("path", { class: "limit", d: `M0 0.5H${width}` }), shape("path", { d: bars.join("") }));
  return svg;
}
