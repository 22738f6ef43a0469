// Fetches a served model's state every two seconds, and shows its live acceptance with the swaps.

import { colour, draw } from "./charts.js";
import { make, update } from "./dom.js";

const byId = (id) => document.getElementById(id);
const formatted = (options) => (seconds) => new Date(1000 * seconds).toLocaleString("en-GB", options);
const clock = formatted({ timeStyle: "short" });
const moment = formatted({ dateStyle: "medium", timeStyle: "short" });
const change = new Intl.NumberFormat("en", { style: "percent", signDisplay: "exceptZero" });
const MARKS_APART = [1, 2, 5, 10, 15, 30, 60, 120, 360, 720, 1440, 2880, 10080, 40320].map((minutes) => 60 * minutes);

function showState(state, name) {
  document.body.dataset.state = state;
  document.title = `${state} · ${name}`;
  update(byId("state"), state);
}

function showFigures({ acceptance_length: live, promoted_acceptance_length: promoted, rounds, recording }) {
  const figures = [
    ["Live acceptance length", live?.toFixed(2) ?? "no traffic"],
    ["Promoted with", promoted?.toFixed(2)],
    ["Since its promotion", live && promoted && change.format(live / promoted - 1)],
    ["Rounds with this drafter", rounds.toLocaleString("en")],
    ["Requests recorded", recording && (recording.requests.recorded ?? 0).toLocaleString("en")],
  ].filter(([, value]) => value);
  update(byId("figures"), ...figures.map(([name, value]) => make("div", "", make("dt", "", name), make("dd", "", value))));
}

/** The server keeps its points in memory, so the chart begins at its last start. */
function showChart({ history, swaps, now, started_at: started, promoted_acceptance_length: promoted }) {
  const points = history.map(({ time, rounds, accepted_tokens: accepted }) => [time, 1 + accepted / rounds]);
  const start = Math.min(now - 300, Math.max(started, (points[0]?.[0] ?? now) - 60));
  const lengths = [...points.map(([, length]) => length), ...(promoted ? [promoted] : [])];
  const top = 1 + 1.15 * Math.max(0.05, ...lengths.map((length) => length - 1));
  const marked = swaps.slice(1).filter(({ swapped_at: time }) => time >= start);
  const level = promoted ? [Math.max(start, swaps.at(-1).swapped_at), now].map((time) => [time, promoted]) : [];
  const atPointer = (describe) => (plot, _, series, pointed) => {
    const index = pointed ?? plot.data[series].findLastIndex(Number.isFinite);
    return Number.isFinite(plot.data[series][index]) ? describe(plot.data[0][index], plot.data[series][index]) : "";
  };
  const dots = { show: points.length <= 60, size: 5, fill: colour("first") };
  const lines = { paths: uPlot.paths.bars({ size: [1, 2, 2] }), width: 0, fill: colour("second") };
  const plain = { points: { show: false } };
  const series = [
    { label: "a minute", ink: "first", data: points, points: dots, value: atPointer((time, y) => `${y.toFixed(2)} at ${clock(time)}`) },
    { label: "promoted with", ink: "quiet", data: level, width: 1, dash: [5, 4], value: () => "", ...plain },
    { label: "swap", ink: "second", data: marked.map((swap) => [swap.swapped_at, top]), value: atPointer(clock), ...lines, ...plain },
  ];
  const label = now - start > 86_400 ? formatted({ day: "numeric", month: "short", hour: "numeric", minute: "numeric" }) : clock;
  draw(byId("live"), series, {
    description: `The live acceptance length over ${points.length} minutes, with ${marked.length} swaps`,
    x: [start, now],
    y: [1, top],
    xAxis: { space: 100, incrs: MARKS_APART, values: (_, marks) => marks.map(label) },
    yAxis: { finest: -2 },
  });
}

function showSwaps(swaps) {
  const rows = swaps.toReversed().flatMap(({ source, swapped_at: time, promoted_acceptance_length: promoted }) => [
    make("dt", "", moment(time) + (promoted ? `, promoted with ${promoted.toFixed(2)}` : "")),
    make("dd", "", make("code", "", source)),
  ]);
  update(byId("next"), ...rows);
  byId("swapped").hidden = !rows.length;
}

function show(server) {
  showState("SERVING", server.url);
  update(byId("name"), server.url);
  update(byId("target"), server.target);
  update(byId("drafter"), ...(server.drafter ? ["Its drafter is ", make("code", "", server.drafter)] : ["It has no drafter that can be swapped."]));
  showFigures(server);
  showChart(server);
  showSwaps(server.swaps);
}

let latest;

async function refresh() {
  try {
    const reply = await fetch("state.json", { signal: AbortSignal.timeout(45_000) });
    if (!reply.ok) throw new Error(await reply.text());
    show((latest = await reply.json()));
    byId("offline").hidden = true;
  } catch (error) {
    showState("UNKNOWN", latest?.url ?? "draftline");
    update(byId("offline"), `This page may be out of date. (${error.message})`);
    byId("offline").hidden = false;
  }
  setTimeout(refresh, 2000);
}

addEventListener("resize", () => latest && showChart(latest));
refresh();
