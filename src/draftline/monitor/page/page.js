// Fetches the run's state every two seconds, and shows it.

import { drawCurves, drawShares, percent } from "./charts.js";
import { make, update } from "./dom.js";

const byId = (id) => document.getElementById(id);
const count = (number) => Math.round(number).toLocaleString("en");
const isOver = (run) => ["DONE", "FAILED", "STOPPED"].includes(run.state);

/** Sets an element's text. In a paragraph, words between backticks are shown as code. */
function setText(id, text) {
  const element = byId(id);
  const parts = element.matches("p") ? text.split(/`([^`]+)`/) : [text];
  update(element, ...parts.map((part, index) => (index % 2 ? make("code", "", part) : part)));
}

function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return `${Math.round(seconds)} s`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function ofBytes(used, total) {
  const unit = (bytes) => (bytes >= 2 ** 30 ? [2 ** 30, "GiB"] : [2 ** 20, "MiB"]);
  const [[usedSize, usedName], [totalSize, totalName]] = [unit(used || total), unit(total)];
  const amount = usedName === totalName ? (used / usedSize).toFixed(1) : `${count(Math.max(1, used / usedSize))} ${usedName}`;
  return `${amount} of ${Number((total / totalSize).toFixed(1))} ${totalName}`;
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
  const share = progress ? (progress.done + progress.in_flight) / progress.total : stages[current] === "train" ? run.step / run.steps : 0;
  update(
    byId("phases"),
    ...stages.map((stage, index) => {
      const item = make("li", "", STAGES[stage]);
      item.style.setProperty("--filled", percent(index < current ? 1 : index === current ? Math.max(0.01, share || 0) : 0));
      item.ariaCurrent = index === current ? "step" : null;
      return item;
    }),
  );
  const title = run.is_own_text === false ? "Score" : "Verdict";
  setText("verdict", run.verdict_text ? `${title}: ${run.verdict_text}` : "");
  byId("verdict").hidden = !run.verdict_text;
  const activity = run.activity.charAt(0).toUpperCase() + run.activity.slice(1);
  const stalled = `No sign of life for ${duration(run.silent_seconds)}. Its last activity was: ${run.activity}.`;
  setText("activity", run.state === "STALLED" ? stalled : [activity, run.loading].filter(Boolean).join(" · "));
  byId("activity").title = byId("activity").textContent;
  byId("activity").hidden = isOver(run);
}

const figure = (label, value, note) =>
  make("div", "", make("dt", "", label), make("dd", "", value || "–", note ? " " : "", make("small", "", note || "")));

function showFigures(run, start) {
  const { acceptance_length: acceptance, best_checkpoint: best } = run;
  const progress = run.state !== "DONE" && run.stage_progress;
  const done = progress
    ? figure(`${STAGES[run.stage]}: ${progress.unit}`, count(progress.done), `of ${count(progress.total)}`)
    : figure("Step", count(run.step), run.steps && `of ${count(run.steps)}`);
  const time = isOver(run)
    ? figure("This start took", duration(run.updated - run.started))
    : figure("Time left in this stage", run.seconds_left && duration(run.seconds_left));
  if (run.stage === "regenerate" && progress) {
    update(byId("figures"), done, figure("Tokens written in this start", count(progress.tokens ?? 0)), time);
    return;
  }
  update(
    byId("figures"),
    done,
    figure("Acceptance length", acceptance?.toFixed(2), start && `from ${start.toFixed(2)}`),
    ...Object.entries(run.other_acceptance).map(([name, length]) => figure(`On ${name}`, length.toFixed(2))),
    figure("Loss", run.loss?.toFixed(3)),
    time,
    figure("Best checkpoint", best?.acceptance_length.toFixed(2), best && `at step ${count(best.step)}`),
    figure("Last checkpoint", run.last_checkpoint && count(run.last_checkpoint)),
    figure("Skipped", count(run.skipped_documents), `documents, ${count(run.skipped_steps)} steps`),
  );
}

/** A failed run's command stands beside its remedy. */
function showNextSteps({ next_steps: steps, failure }) {
  const entries = steps.flatMap(({ purpose, command }) => [make("dt", "", purpose), make("dd", "", make("code", "", command))]);
  byId("next").hidden = Boolean(failure) || !steps.length;
  update(byId("resume"), ...(failure ? entries : []));
  update(byId("next"), ...(failure ? [] : entries));
}

const inkOfOther = (index) => `other-${index % 4}`;

function showRanking(run) {
  byId("overlay").hidden = !run.ranking;
  if (!run.ranking) return;
  update(byId("ranking"), run.ranking);
  const scores = [run, ...run.others].map(({ name, best }, index) => {
    const interval = best?.interval ? `(${best.interval.map((end) => end.toFixed(3)).join(" to ")}) ` : "";
    const score = figure(name, best?.acceptance_length.toFixed(3), best && `${interval}at step ${count(best.step)}`);
    score.style.setProperty("--ink", `var(--${index ? inkOfOther(index - 1) : "first"})`);
    return score;
  });
  update(byId("scores"), ...scores);
}

function showFaults(faults) {
  byId("recovered").hidden = !faults.length;
  update(byId("faults"), ...faults.map((fault) => make("li", "", fault)));
}

function showBottleneck({ rates, device, takes_turns: takesTurns, volume_bytes: used, quota_bytes: quota }) {
  const remedy = device === "cuda" ? "More passes, or another GPU for the server," : "More passes";
  const verdicts = {
    server: `The server: the trainer waits for states. ${remedy} would use that time.`,
    trainer: "The trainer: states are ready when it needs them.",
    turns: "The server and the trainer take turns. Each rate counts only that side's own turns.",
  };
  setText("span", rates?.span ?? "");
  setText("bottleneck", rates ? verdicts[takesTurns ? "turns" : rates.bottleneck] : "The bottleneck is shown after the first steps.");
  const meters = [];
  if (rates) {
    const fastest = Math.max(rates.server ?? 0, rates.trainer);
    if (rates.server) meters.push(meter("Server, while it has work", `${count(rates.server)} tokens/s`, rates.server / fastest));
    meters.push(meter("Trainer, over all passes", `${count(rates.trainer)} tokens/s`, rates.trainer / fastest));
    if (!takesTurns) meters.push(meter("Trainer's time spent waiting", percent(rates.waiting), rates.waiting));
  }
  if (quota) meters.push(meter("Volume", ofBytes(used, quota), used / quota));
  update(byId("sides"), ...meters);
}

function showGpus(gpus) {
  byId("hardware").hidden = !gpus.length;
  update(
    byId("gpus"),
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

function showFailure({ failure }) {
  byId("failure").hidden = !failure;
  if (!failure) return;
  setText("cause", failure.cause);
  setText("remedy", failure.remedy ?? "Fix the problem that is described above.");
  setText("details", failure.details);
  byId("details").hidden = !failure.details;
}

/** Shows a log and scrolls to its end, unless the reader has scrolled away from the end or selected some of it. */
function showLog(id, text) {
  const log = byId(id);
  if (!getSelection().isCollapsed && log.contains(getSelection().anchorNode)) return;
  const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 8;
  setText(id, text);
  if (follows) log.scrollTop = log.scrollHeight;
}

function showCurves(run, start) {
  const { curves, best, others } = run;
  const overlay = (key, note = "") =>
    others.map(({ name, curves, same_held_out: isAlike }, index) => ({
      label: `${name}${isAlike ? "" : " (other data)"}${note}`,
      ink: inkOfOther(index),
      data: curves[key],
    }));
  const own = { label: others.length ? run.name : "this run", ink: "first", data: curves.acceptance, dots: true, best };
  const level = start && { value: start, label: `${run.init ? "starting drafter" : "untrained"}: ${start.toFixed(2)}` };
  const scored = overlay("acceptance").map((curve, index) => ({ ...curve, best: others[index].best }));
  drawCurves(byId("acceptance"), [own, ...scored], { level, best: best && [best.step, best.acceptance_length] });
  const losses = [
    { label: "training", ink: "first", data: curves.loss },
    { label: "held out", ink: "second", data: curves.validation_loss, dots: true },
    ...overlay("validation_loss", ", held out"),
  ];
  byId("steep").hidden = !drawCurves(byId("loss"), losses, { skipsSteepStart: true });
  drawShares(byId("positions"), curves.by_position, curves.by_position_at_start);
}

function show(run) {
  const [firstStep, firstScore] = run.curves.acceptance[0] ?? [];
  const start = firstStep === 0 ? firstScore : undefined;
  showState(run.state, run.name);
  setText("name", run.name);
  setText("target", run.target ? `A drafter for ${run.target}${run.init ? `, from ${run.init}` : ""}` : "");
  showFailure(run);
  showStages(run);
  showFigures(run, start);
  showNextSteps(run);
  showRanking(run);
  showCurves(run, start);
  showFaults(run.faults);
  showBottleneck(run);
  showGpus(run.gpus);
  showLog("run-log", run.logs.run || "Nothing yet.");
  showLog("server-log", run.logs.server || "Nothing here. A server that runs elsewhere keeps its own log.");
}

let latest;

/** Returns the run's state. Otherwise it throws an error whose message says what is wrong. */
async function fetchState() {
  const reply = await fetch("state.json", { signal: AbortSignal.timeout(15_000) }).catch((error) => {
    throw new Error(`The monitor does not answer (${error.message}).`);
  });
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

async function refresh() {
  try {
    show((latest = await fetchState()));
    byId("offline").hidden = true;
  } catch (error) {
    showState("UNKNOWN", latest?.name ?? "draftline");
    setText("offline", `${error.message}${latest ? " This page may be out of date." : ""}`);
    byId("offline").hidden = false;
  }
  setTimeout(refresh, 2000);
}

addEventListener("resize", () => latest && byId("offline").hidden && show(latest));
refresh();
