// The steps around a halt under one slider: pictures, features, scores and charts.
import { chart } from "./chart.js";
import { h, setText } from "./dom.js";
import { fixed, number } from "./format.js";
import { button, choice } from "./parts.js";
import { pictureRow } from "./pictures.js";
import { scoreList } from "./scores.js";
import { traceCharts } from "./traces.js";

const PLAY_MILLISECONDS = 300;

/** What the score that fired means, in plain words. */
export function finding({ channel, subject, side, features, too_calm }) {
  if (channel == null) return null;
  if (features[0]?.stuck) return `${features[0].name} has stopped changing.`;
  if (too_calm) return "The world has become too easy to predict: something is gone, or has stopped moving.";
  if (channel.endsWith(".post_least")) return "The whole picture has changed a little, as with noise or other lighting.";
  if (subject === "features") return `${features[0].name} did not follow the model's prediction.`;
  return side === "post"
    ? "It saw something that its model neither expected nor can redraw."
    : "The world did not do what its model predicted.";
}

/** `trace` may cover more steps than the scene. */
export function sceneView(
  scene,
  trace = { ...scene.scores, x: scene.steps, cusum: scene.cusum, threshold: scene.threshold },
) {
  const halt = scene.steps[scene.focus];
  const onpick = (step) => show(step - scene.steps[0]);
  const pictures = scene.pictures.map(pictureRow);
  const features = scene.features.map((feature, rank) => featureChart(scene, feature, rank, { halt, onpick }));
  const [scores, charts, slider] = [scoreList(scene), traceCharts({ halt, onpick }), stepSlider(scene, show)];
  let [index, side] = [scene.focus, scene.side === "post" ? "post" : "prior"];

  function show(wanted) {
    index = Math.max(0, Math.min(wanted, scene.steps.length - 1));
    for (const part of [...pictures, scores, slider]) part.show(index, side);
    for (const part of [...features, charts]) part.mark(scene.steps[index]);
  }

  const hasBothSides = scene.pictures.some(({ sides }) => sides.prior && sides.post);
  const sides = { prior: "Prediction", post: "Reconstruction" };
  const seenBlock = pictures.length > 0 && [
    h(
      "header",
      h("h3", "What it saw"),
      hasBothSides && choice("Compare with", sides, side, (chosen) => ((side = chosen), show(index))),
    ),
    pictures.map((picture) => picture.element),
  ];
  const featureBlock = features.length > 0 && [
    h(
      "header",
      h("h3", "Features that deviated most"),
      h("p.hint", `${features.length} of ${scene.feature_count}, ranked at step ${halt}`),
    ),
    h(
      ".charts.features",
      features.map((feature) => feature.element),
    ),
  ];
  const blocks = scene.subject === "features" ? [featureBlock, seenBlock] : [seenBlock, featureBlock];
  charts.show(trace);
  show(index);
  return h(".scene", h("section.card.evidence", blocks, slider.element), scores.element, charts.element);
}

function featureChart(scene, { name, observed, predicted, deviation, stuck }, rank, settings) {
  const drawn = chart({
    title: `${rank + 1}. ${name}`,
    hint: stuck ? "stuck" : deviation != null && `${fixed(deviation)}× its nominal error`,
    lines: [
      { label: "observed", tone: "accent" },
      { label: "predicted", tone: "warning", dashed: true },
    ],
    ...settings,
  });
  drawn.show([scene.steps, observed, predicted]);
  return drawn;
}

function stepSlider({ steps, focus, actions, times }, onslide) {
  const last = steps.length - 1;
  const input = h("input", { type: "range", min: 0, max: last, "aria-label": "Step" });
  const [step, detail, play] = [h("b"), h("span"), button("Play", () => (timer ? pause() : start()))];
  let timer = null;
  input.addEventListener("input", () => (pause(), onslide(input.valueAsNumber)));

  function start() {
    if (input.valueAsNumber >= focus) onslide(Math.max(0, focus - 8));
    setText(play, "Pause");
    timer = setInterval(() => {
      onslide(input.valueAsNumber + 1);
      if (input.valueAsNumber === last || !input.isConnected) pause();
    }, PLAY_MILLISECONDS);
  }

  function pause() {
    timer = clearInterval(timer);
    setText(play, "Play");
  }

  function show(index) {
    const seconds = times && Math.abs(times[index] - times[focus]).toFixed(2);
    const distance = times ? `${seconds} s ` : "";
    const when = index === focus ? "the halt" : `${distance}${index < focus ? "before" : "after"} the halt`;
    const action = actions[index] ? `after action ${actions[index].map(number).join(", ")}` : "at the reset";
    input.value = index;
    input.ariaValueText = `step ${steps[index]}, ${when}`;
    setText(step, `Step ${steps[index]}`);
    setText(detail, `${when} · ${action}`);
  }

  return { element: h(".slider", play, input, h("p", step, detail)), show };
}
