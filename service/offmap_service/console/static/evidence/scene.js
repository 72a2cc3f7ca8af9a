// The steps around a halt under one slider. The view that shows the change comes first.
import { errorChart, featureChart, timeline } from "evidence/features.js";
import { COMPARISONS, pictureRow } from "evidence/pictures.js";
import { actionList, scoreList } from "evidence/scores.js";
import { stepSlider } from "evidence/slider.js";
import { nearnessChart, surpriseChart } from "evidence/traces.js";
import { h } from "lib/dom.js";
import { choice } from "lib/parts.js";

export function sceneView(scene) {
  const { steps } = scene;
  const line = timeline(scene);
  const trace = { ...scene.trace, ...line.trace };
  const axes = { ...line.axes, onpick: show };
  const pictures = scene.pictures.map((picture) => pictureRow(picture, scene.images));
  const features = scene.features.map((feature) => featureChart(feature, trace, axes));
  if (scene.features[0]?.expected) features.splice(1, 0, errorChart(scene.features[0], trace, axes));
  const [nearness, surprise] = [nearnessChart(axes), surpriseChart(axes)];
  const [scores, action, slider] = [scoreList(scene), actionList(scene), stepSlider(scene, show)];
  let [index, comparison] = [scene.focus, scene.comparison];

  function show(wanted) {
    index = Math.max(0, Math.min(wanted, steps.length - 1));
    for (const part of [...pictures, scores, action, slider]) part.show(index, comparison);
    for (const part of [...features, nearness, surprise]) part.mark(index);
  }

  function compareWith(chosen) {
    comparison = chosen;
    show(index);
  }

  const blocks = [pictureBlock(scene, pictures, compareWith), featureBlock(scene, features)];
  if (scene.features_first) blocks.reverse();
  [nearness, surprise].forEach((each) => each.show(trace));
  show(index);
  return h(
    "section.card.scene",
    blocks,
    steps.length > 1 && nearness.element,
    h("details", h("summary", "Scores"), h(".figures", scores.element, surprise.element, action.element)),
    slider.element,
  );
}

function pictureBlock(scene, rows, onchoose) {
  if (!rows.length) return null;
  const offered = Object.keys(scene.pictures[0].comparisons).map((kind) => [kind, COMPARISONS[kind].name]);
  const chooser = offered.length > 1 && choice("Compare with", Object.fromEntries(offered), scene.comparison, onchoose);
  return h("section", h("header", h("h2", "What it saw"), chooser), h(".cameras", ...rows.map((row) => row.element)));
}

function featureBlock({ features, feature_count }, charts) {
  if (!charts.length) return null;
  const hint =
    features.length < feature_count && `The ${features.length} of ${feature_count} furthest from what was expected`;
  return h(
    "section",
    h("header", h("h2", "What it measured"), hint && h("p.hint", hint)),
    h(".features", ...charts.map((each) => each.element)),
  );
}
