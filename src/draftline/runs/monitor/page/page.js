// Fetches the run's state every two seconds, and shows it. Data from the run is always inserted as text, never as markup.

import { drawCurves, drawShares } from "./charts.js";

const byId = (id) => document.getElementById(id);
const count = (number) => Math.round(number).toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

/**
 * Sets an element's text. Unchanged text is not replaced, so that the reader can select it.
 * In a paragraph, words between backticks are shown as code.
 */
function setText(id, text) {
  const element = byId(id);
  if (element.dataset.text === text) return;
  element.dataset.text = text;
  const parts = element.matches("p") ? text.split(/`([^`]+)`/) : [text];
  element.replaceChildren(...parts.map((part, index) => (index % 2 ? make("code", "", part) : part)));
}

function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return `${Math.round(seconds)} s`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function ofBytes(used, total) {
  const [unit, name] = total >= 2 ** 30 ? [2 ** 30, "GiB"] : [2 ** 20, "MiB"];
  return `${(used / unit).toFixed(1)} of ${(total / unit).toFixed(0)} ${name}`;
}

function meter(label, value, share) {
  const bar = make("i", "");
  bar.style.setProperty("--filled", percent(Math.min(1, share)));
  return make("div", "meter", make("span", "", label), make("span", "", value), bar);
}

function showState(state, name) {
  document.body.dataset.state = state;
  document.title = `${state} · ${name}`;
  setText("state", state);
}

const STAGES = { regenerate: "Regenerate", train: "Train", compare: "Compare", export: "Export" };

function showStages(run) {
  const stages = run.stages.length ? run.stages : ["train"];
  const current = run.state === "DONE" ? stages.length : Math.max(0, stages.indexOf(run.stage));
  const progress = run.stage_progress;
  const share = progress ? progress.done / progress.total : stages[current] === "train" ? run.step / run.steps : 0;
  byId("phases").replaceChildren(
    ...stages.map((stage, index) => {
      const item = make("li", "", STAGES[stage]);
      item.style.setProperty("--filled", percent(index < current ? 1 : index === current ? Math.max(0.01, share || 0) : 0));
      item.ariaCurrent = index === current ? "step" : null;
      return item;
    }),
  );
  setText("verdict", run.verdict_text ? `Verdict: ${run.verdict_text}` : "");
  byId("verdict").hidden = !run.verdict_text;
  const activity = run.activity[0].toUpperCase() + run.activity.slice(1);
  const stalled = `No sign of life for ${duration(run.silent_seconds)}. Its last activity was: ${run.activity}.`;
  setText("activity", run.state === "STALLED" ? stalled : [activity, run.loading].filter(Boolean).join(" · "));
  byId("activity").hidden = run.state === "TRAINING" ? run.phase === "stepping" : ["DONE", "FAILED", "STOPPED"].includes(run.state);
}

function showFigures(run, start) {
  const isOver = ["DONE", "FAILED", "STOPPED"].includes(run.state);
  const acceptance = run.acceptance_length ?? run.curves.acceptance.at(-1)?.[1];
  const progress = run.state !== "DONE" && run.stage_progress;
  const figures = [
    progress
      ? [`${STAGES[run.stage]}: ${progress.unit}`, count(progress.done), `of ${count(progress.total)}`]
      : ["Step", count(run.step), run.steps && `of ${count(run.steps)}`],
    ["Acceptance length", acceptance?.toFixed(2), start && `from ${start.toFixed(2)}`],
    ...Object.entries(run.other_acceptance).map(([name, length]) => [`On ${name}`, length.toFixed(2)]),
    ["Loss", run.loss?.toFixed(3)],
    isOver
      ? ["This start took", duration(run.updated - run.started)]
      : ["Time left in this stage", run.seconds_left && duration(run.seconds_left)],
    ["Last checkpoint", run.last_checkpoint && count(run.last_checkpoint)],
    ["Skipped", count(run.skipped_documents), `documents, ${count(run.skipped_steps)} steps`],
  ];
  byId("figures").replaceChildren(
    ...figures.map(([label, value, note]) =>
      make("div", "", make("dt", "", label), make("dd", "", value || "–", make("small", "", note ? ` ${note}` : ""))),
    ),
  );
}

function showBottleneck({ rates, volume_bytes: used, quota_bytes: quota }) {
  const verdicts = {
    server: "The server: the trainer waits for states. More passes, or another GPU for the server, would use that time.",
    trainer: "The trainer: states are ready when it needs them.",
  };
  setText("bottleneck", rates ? verdicts[rates.bottleneck] : "The bottleneck is shown after the first steps.");
  const meters = [];
  if (rates) {
    const fastest = Math.max(rates.server ?? 0, rates.trainer);
    if (rates.server) meters.push(meter("Server, while it has work", `${count(rates.server)} tokens/s`, rates.server / fastest));
    meters.push(meter("Trainer, over all passes", `${count(rates.trainer)} tokens/s`, rates.trainer / fastest));
    meters.push(meter("Trainer's time spent waiting", percent(rates.waiting), rates.waiting));
  }
  if (quota) meters.push(meter("Volume", ofBytes(used, quota), used / quota));
  byId("sides").replaceChildren(...meters);
}

function showGpus(gpus) {
  byId("hardware").hidden = !gpus.length;
  byId("gpus").replaceChildren(
    ...gpus.map((gpu) =>
      make(
        "div",
        "meters",
        make("div", "", `${gpu.label} `, make("span", "quiet", gpu.name)),
        meter("Load", gpu.load === null ? "not reported" : percent(gpu.load), gpu.load ?? 0),
        meter("Memory", ofBytes(gpu.used_bytes, gpu.total_bytes), gpu.used_bytes / gpu.total_bytes),
      ),
    ),
  );
}

function showFailure({ failure, last_checkpoint: saved }) {
  byId("failure").hidden = !failure;
  if (!failure) return;
  const next = saved ? `resumes after step ${count(saved)}` : "starts it again";
  setText("cause", failure.cause);
  setText("remedy", `${failure.remedy ?? "Fix the problem that is described above."} The same command then ${next}.`);
  setText("details", failure.details);
  byId("details").hidden = !failure.details;
}

/** Shows a log and scrolls to its end, unless the reader has scrolled away from the end. */
function showLog(id, text) {
  const log = byId(id);
  const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 8;
  setText(id, text);
  if (follows) log.scrollTop = log.scrollHeight;
}

function show(run) {
  const { loss, validation_loss: heldOut, acceptance, by_position: shares, by_position_at_start: first } = run.curves;
  const start = acceptance[0]?.[1];
  const level = start && { value: start, label: `${run.init ? "starting drafter" : "untrained"}: ${start.toFixed(2)}` };
  showState(run.state, run.name);
  setText("name", run.name);
  setText("target", run.target ? `A drafter for ${run.target}${run.init ? `, from ${run.init}` : ""}` : "");
  showFailure(run);
  showStages(run);
  showFigures(run, start);
  drawCurves(byId("acceptance"), [{ className: "first", points: acceptance, dots: true }], level);
  // An untrained drafter's first losses are left out, because they are so large that the rest would look flat.
  const settled = (points) => points.filter(([step]) => step > (run.init ? -1 : run.step / 100));
  drawCurves(byId("loss"), [{ className: "first", points: settled(loss) }, { className: "second", points: settled(heldOut), dots: true }]);
  drawShares(byId("positions"), shares, first);
  showBottleneck(run);
  showGpus(run.gpus);
  showLog("run-log", run.logs.run || "Nothing yet.");
  showLog("server-log", run.logs.server || "Nothing here. A server that runs elsewhere keeps its own log.");
}

let latest;

async function refresh() {
  try {
    const reply = await fetch("state.json", { signal: AbortSignal.timeout(15_000) });
    if (!reply.ok) throw new Error(await reply.text());
    show((latest = await reply.json()));
    byId("offline").hidden = true;
  } catch (error) {
    showState("UNKNOWN", latest?.name ?? "draftline");
    setText("offline", `The monitor does not answer, so this page may be out of date. (${error.message})`);
    byId("offline").hidden = false;
  }
  setTimeout(refresh, 2000);
}

addEventListener("resize", () => latest && byId("offline").hidden && show(latest));
refresh();
