// Draws two kinds of small SVG chart. Each is drawn at the size of its box, so that its text is never scaled.

import { update } from "./dom.js";

const MARGIN = { left: 42, right: 16, top: 14, bottom: 22 };
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

function add(parent, tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

/** Returns about `count` round numbers that cover the range from `low` to `high`. */
function ticks(low, high, count) {
  const rough = (high - low || Math.abs(high) / 10 || 1) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.floor(low / gap);
  return Array.from({ length: Math.max(1, Math.ceil(high / gap) - first) + 1 }, (_, i) => (first + i) * gap);
}

/** Draws the horizontal grid in a new SVG element. Returns that element and the scales of its two axes. */
function frame(box, description, xEnd, marks, format) {
  const { clientWidth: width, clientHeight: height } = box;
  const svg = add(document.createDocumentFragment(), "svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": description });
  const [low, high] = [marks[0], marks.at(-1)];
  const x = (value) => MARGIN.left + (value / xEnd) * (width - MARGIN.left - MARGIN.right);
  const y = (value) => MARGIN.top + ((high - value) / (high - low)) * (height - MARGIN.top - MARGIN.bottom);
  for (const mark of marks) {
    add(svg, "line", { class: "grid", x1: x(0), x2: x(xEnd), y1: y(mark), y2: y(mark) });
    add(svg, "text", { x: x(0) - 6, y: y(mark) + 4, "text-anchor": "end" }, format(mark));
  }
  const labelBelow = (at, text) => add(svg, "text", { x: x(at), y: height - 5, "text-anchor": "middle" }, text);
  return { svg, x, y, labelBelow };
}

/** Leaves out the points of the first tenth that are so high that the rest of the curves would look flat. */
function withoutSteepStart(series) {
  const ends = series.map(({ points }) => (points.at(-1)?.[0] ?? 0) / 10);
  const later = series.flatMap(({ points }, index) => points.filter(([step]) => step > ends[index]).map(([, value]) => value));
  if (later.length < 10) return series;
  const ceiling = Math.max(...later) + (Math.max(...later) - Math.min(...later)) / 2;
  return series.map((curve, index) => {
    const lastHigh = curve.points.findLastIndex(([step, value]) => step <= ends[index] && value > ceiling);
    return { ...curve, points: curve.points.slice(lastHigh + 1) };
  });
}

/**
 * Draws a line chart. Each series is { className, points, dots }, and each point is [step, value].
 * `level` is a horizontal line, given as { value, label }, and `best` is a point to put a ring around.
 */
export function drawCurves(box, allSeries, { level, best, skipsSteepStart }) {
  const series = skipsSteepStart ? withoutSteepStart(allSeries) : allSeries;
  const points = [...(best ? [best] : []), ...series.flatMap((curve) => curve.points)];
  if (!points.length) return update(box, "Nothing measured yet");
  const values = points.map(([, value]) => value);
  const end = Math.max(1, ...points.map(([step]) => step));
  const marks = ticks(Math.min(...values), Math.max(...values), 4);
  const description = `Between ${short.format(Math.min(...values))} and ${short.format(Math.max(...values))}, over ${end} steps`;
  const decimals = Math.min(6, Math.max(0, -Math.floor(Math.log10(marks[1] - marks[0]) + 1e-9)));
  const format = (mark) => (decimals ? mark.toFixed(decimals) : short.format(mark));
  const { svg, x, y, labelBelow } = frame(box, description, end, marks, format);
  for (const step of ticks(0, end, box.clientWidth / 90)) {
    if (step <= end && Number.isInteger(step)) labelBelow(step, short.format(step));
  }
  if (level) {
    add(svg, "line", { class: "level", x1: x(0), x2: x(end), y1: y(level.value), y2: y(level.value) });
  }
  for (const { className, points, dots } of series) {
    add(svg, "polyline", { class: className, points: points.map(([step, value]) => `${x(step)},${y(value)}`).join(" ") });
    for (const [step, value] of dots && points.length <= 40 ? points : points.slice(-1)) {
      const dot = add(svg, "circle", { class: className, cx: x(step), cy: y(value), r: 3 });
      add(dot, "title", {}, `Step ${step}: ${value.toFixed(3)}`);
    }
  }
  if (best) {
    const ring = add(svg, "circle", { class: "best", cx: x(best[0]), cy: y(best[1]), r: 7 });
    add(ring, "title", {}, `The best checkpoint, at step ${best[0]}: ${best[1].toFixed(3)}`);
  }
  const remark = (height, text) => add(svg, "text", { class: "remark", x: x(end) - (best ? 12 : 0), y: height, "text-anchor": "end" }, text);
  if (level) remark(y(level.value) - 5, level.label);
  if (series.some((curve, index) => curve.points.length < allSeries[index].points.length)) {
    remark(MARGIN.top - 4, "The first losses are above the scale");
  }
  update(box, svg);
}

/** Shares as bars, each with a stroke where it stood at the start. */
export function drawShares(box, shares, atStart) {
  if (!shares.length) return update(box, "Nothing measured yet");
  const percent = (share) => `${Math.round(100 * share)}%`;
  const marks = ticks(0, Math.max(0.04, ...shares, ...atStart), 4);
  const { svg, x, y, labelBelow } = frame(box, shares.map(percent).join(", "), shares.length, marks, percent);
  const width = Math.min(56, 0.7 * (x(1) - x(0)));
  shares.forEach((share, slot) => {
    const left = x(slot + 0.5) - width / 2;
    const bar = add(svg, "rect", { class: "first", x: left, width, y: y(share), height: y(0) - y(share), rx: 2 });
    add(bar, "title", {}, `Position ${slot + 1}: ${percent(share)}`);
    add(svg, "rect", { class: "start", x: left - 1, width: width + 2, y: y(atStart[slot] ?? 0) - 1, height: 2 });
    if (slot % Math.ceil(20 / (x(1) - x(0))) === 0) labelBelow(slot + 0.5, slot + 1);
  });
  update(box, svg);
}
