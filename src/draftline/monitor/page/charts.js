// Draws the page's charts with uPlot. A chart's legend gives the latest values, or those under the pointer.

import { update } from "./dom.js";

const HEIGHT = 190;
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });
const plots = new Map();

export const percent = (share) => `${Math.round(100 * share)}%`;

/** A canvas can't use a CSS variable. So the colour is looked up at each drawing, and follows the reader's theme. */
export const colour = (name) => () => getComputedStyle(document.body).getPropertyValue(`--${name}`);

/** The gap between an axis' marks is 1, 2 or 5 times a power of ten, from `finest` up. So no label has to be rounded. */
function axis({ finest, ...options }) {
  const incrs = [...Array(16).keys()].flatMap((power) => [1, 2, 5].map((digit) => Number(`${digit}e${finest + power}`)));
  return { incrs, stroke: colour("quiet"), font: "11px system-ui, sans-serif", ticks: { show: false }, ...options };
}

/**
 * Shows the series in `box`. Each is { label, ink, data, best } with any of uPlot's options, and its data are [x, y] pairs.
 * A chart that has the same series as before is only given the new data, so that the pointer's place stays.
 */
export function draw(box, allSeries, { description, x, y, xAxis, yAxis }) {
  const series = allSeries.filter(({ data }) => data.length);
  const labels = JSON.stringify(series.map(({ label, ink }) => [label, ink]));
  if (plots.get(box)?.labels !== labels) {
    plots.get(box)?.plot?.destroy();
    update(box, series.length ? "" : "Nothing measured yet");
    plots.set(box, { labels, plot: series.length ? create(box, series, xAxis, yAxis) : null });
  }
  const { plot } = plots.get(box);
  plot?.batch(() => {
    plot.hooks.draw = [() => drawIntervals(plot, series.filter(({ best }, at) => best?.interval && plot.series[at + 1].show))];
    plot.scales.y.range = () => y; // A click on the legend makes uPlot ask for it again.
    plot.setSize({ width: box.clientWidth, height: HEIGHT });
    plot.setData(uPlot.join(series.map(({ data }) => [data.map(([at]) => at), data.map(([, value]) => value)])), false);
    plot.setScale("x", { min: x[0], max: x[1] });
    plot.setScale("y", { min: y[0], max: y[1] });
    Object.assign(plot.ctx.canvas, { role: "img", ariaLabel: description });
  });
  plot?.setLegend(); // uPlot renews the legend by itself only when a scale or the pointer moves.
}

function create(box, series, xAxis, yAxis) {
  const options = {
    width: box.clientWidth,
    height: HEIGHT,
    padding: [10, 16, 0, 0],
    scales: { x: { time: false, range: (_, low, high) => [low, high] }, y: { auto: false } },
    axes: [
      axis({ size: 24, finest: 0, grid: { show: false }, values: (_, marks) => marks.map(short.format), ...xAxis }),
      axis({ size: 44, grid: { stroke: colour("line"), width: 1 }, ...yAxis }),
    ],
    series: [{}, ...series.map(({ ink, data, best, ...rest }) => ({ class: `ink-${ink}`, stroke: colour(ink), width: 1.8, ...rest }))],
    legend: { markers: { width: 0, fill: (_, index) => `var(--${series[index - 1].ink})` } },
    cursor: { y: false, drag: { x: false }, hover: { skip: [undefined] } },
  };
  return new uPlot(options, [[], ...series.map(() => [])], box);
}

/** Draws each curve's interval as a bar with two ends. Bars at the same step stand side by side. */
function drawIntervals(plot, curves) {
  const [{ ctx }, half] = [plot, 3 * devicePixelRatio];
  ctx.save();
  ctx.setLineDash([]);
  curves.forEach(({ ink, best: { step, interval } }, index) => {
    const before = curves.slice(0, index).filter(({ best }) => best.step === step).length;
    const x = Math.round(plot.valToPos(step, "x", true)) - 2.5 * half * before;
    const [low, high] = interval.map((end) => Math.round(plot.valToPos(end, "y", true)));
    Object.assign(ctx, { strokeStyle: colour(ink)(), lineWidth: 2 * devicePixelRatio });
    ctx.stroke(new Path2D(`M${x},${low} V${high} M${x - half},${low} h${2 * half} M${x - half},${high} h${2 * half}`));
  });
  ctx.restore();
}

/** Returns the top of the scale. An untrained drafter's first losses are so high that the rest would look flat. */
function aboveLaterValues(curves) {
  const later = curves.flatMap(({ data }) => data.filter(([step]) => step > data.at(-1)[0] / 10).map(([, value]) => value));
  return later.length < 10 ? Infinity : Math.max(...later) + (Math.max(...later) - Math.min(...later)) / 2;
}

function valueAtStep(plot, _, series, pointed) {
  const index = pointed ?? plot.data[series].findLastIndex(Number.isFinite);
  const value = plot.data[series][index];
  return Number.isFinite(value) ? `${value.toFixed(3)} at step ${plot.data[0][index].toLocaleString("en")}` : "";
}

/**
 * Draws a line chart. Each curve is { label, ink, data, dots, best }, and its data are [step, value] pairs.
 * A curve's `best` is the score of its best checkpoint, whose interval is drawn.
 * `level` is a horizontal line, given as { value, label }, and `best` is a point to put a ring around.
 * Returns whether the first values are above the scale.
 */
export function drawCurves(box, curves, { level, best, skipsSteepStart }) {
  const ends = curves.flatMap((curve) => curve.best?.interval?.map((end) => [curve.best.step, end]) ?? []);
  const all = [...(best ? [best] : []), ...ends, ...curves.flatMap(({ data }) => data)];
  const [values, end] = [all.map(([, value]) => value), Math.max(1, ...all.map(([step]) => step))];
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const top = Math.min(high, skipsSteepStart ? aboveLaterValues(curves) : high);
  const y = uPlot.rangeNum(low, Math.max(top, low + 0.01), 0.1, true);
  const series = curves.map(({ dots, ...curve }) => {
    const filter = (plot, index) => {
      const measured = [...plot.data[index].keys()].filter((at) => Number.isFinite(plot.data[index][at]));
      return dots && measured.length <= 40 ? measured : measured.slice(-1);
    };
    return { ...curve, value: valueAtStep, points: { show: true, filter, size: 6, fill: colour(curve.ink) } };
  });
  if (best) {
    const points = { show: true, size: 16, width: 2, fill: "transparent" };
    series.push({ label: "best checkpoint", ink: "good", data: [best], value: valueAtStep, points });
  }
  if (level) {
    const data = [0, end].map((step) => [step, level.value]);
    series.push({ label: level.label, ink: "quiet", data, value: () => "", width: 1, dash: [5, 4], points: { show: false } });
  }
  const description = `Between ${short.format(low)} and ${short.format(high)}, over ${end} steps`;
  draw(box, series, { description, x: [0, end], y, xAxis: { space: 70 }, yAxis: { finest: -3 } });
  return high > y[1];
}

/** Draws shares as bars, each with a dot where it stood at the start. */
export function drawShares(box, shares, atStart) {
  const byPosition = (values) => values.map((share, slot) => [slot + 1, share]);
  const value = (plot, share, _, index) => (Number.isFinite(share) ? `${percent(share)} at position ${plot.data[0][index]}` : "");
  const bars = { paths: uPlot.paths.bars({ size: [0.7, 56] }), width: 0, fill: colour("first"), points: { show: false } };
  const dots = { paths: () => null, points: { show: true, size: 7, width: 1, stroke: colour("card"), fill: colour("text") } };
  const series = [
    { label: "latest", ink: "first", data: byPosition(shares), value, ...bars },
    { label: "at the start", ink: "text", data: byPosition(atStart), value, ...dots },
  ];
  draw(box, series, {
    description: shares.map(percent).join(", "),
    x: [0.5, shares.length + 0.5],
    y: [0, Math.min(1, 1.1 * Math.max(0.04, ...shares, ...atStart))],
    xAxis: { space: 20 },
    yAxis: { finest: -2, values: (_, marks) => marks.map(percent) },
  });
}
