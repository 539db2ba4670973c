// The page: a summary of each folder, the runs' curves, and the episodes.

const figure = (label, value, note) =>
  el("div", { class: "figure" }, el("span", { class: "soft" }, label), el("b", {}, value), note && el("span", { class: "soft" }, note));
const interval = (low, high) => `${percent(low)} to ${percent(high)}`;
const duration = (seconds) =>
  seconds < 90 ? `${number(seconds)} s` : seconds < 5400 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;

// How much of a success could be memory.
const memoryFigures = (seen, { lookup }) => [
  seen && figure("Met in training", percent(seen.share), "of first observations"),
  seen?.others && figure("On the others", percent(seen.others.success), interval(seen.others.ci_low, seen.others.ci_high)),
  lookup && figure("Lookup table", percent(lookup.success), `from ${lookup.training_tasks} tasks`),
];

function runSummary(run) {
  const atStart = run.validations.filter(([step]) => step === 0 && !run.tasksChanged), latest = run.validations.at(-1);
  const stages = atStart.map((row, n) => [run.warmed && n === atStart.length - 1 ? "After the warm start" : "Held out, before", row]);
  if (latest?.[0]) stages.push([`Held out, step ${latest[0]}`, latest]);
  return [
    el("div", { class: "figures" },
      stages.map(([label, [, rate, low, high]]) => figure(label, percent(rate), interval(low, high))),
      memoryFigures(run.seen, run.baselines),
      figure("Steps", String(run.steps)), figure("Time", duration(Object.values(run.seconds).reduce((a, b) => a + b)))),
    run.warnings.map(({ step, text }) => el("div", { class: "warning" }, el("b", {}, `From step ${step}. `), text)),
  ];
}

function evaluationSummary({ result, tint }) {
  if (!result) return el("p", { class: "soft" }, "No episode has been scored yet.");
  const [k, passed] = Object.entries(result.pass_at_k).at(-1), wins = Math.round(result.success * result.episodes);
  return [
    el("div", { class: "figures" },
      figure(result.unfinished ? "Success so far" : `Success, ${result.split}`, percent(result.success), interval(result.ci_low, result.ci_high)),
      memoryFigures(result.seen, result.baselines),
      k > 1 && figure(`pass@${k}`, percent(passed)), figure("Episodes", String(result.episodes), `${result.tasks} tasks`),
      figure("Return", number(result.return)), figure("Turns", number(result.turns)),
      Object.entries(result.metrics ?? {}).map(([name, mean]) => figure(name, number(mean)))),
    intervalBars([["this", result, tint], ...Object.entries({ ...result.tags, ...result.baselines }).map(([name, each]) => [name, each, "var(--soft)"])]),
    Object.entries(result.seats ?? {}).map(([seat, { wins, draws, losses }]) => el("div", { class: "seat" },
      el("span", { class: "soft" }, `In seat ${seat}`),
      shares([["wins", wins, "var(--good)"], ["draws", draws, "var(--soft)"], ["losses", losses, "var(--bad)"]], String))),
    shares([["won", wins, "var(--good)"], ...Object.entries(result.failures).map(([kind, count], n) =>
      [kind, count, ["var(--warn)", "var(--c3)", "var(--bad)", "var(--soft)"][n]])], String),
  ];
}

function curves(runs) {
  if (!runs.length) return null;
  const of = (name, more) => runs.map((run) => ({ points: run.curves[name], tint: run.tint, ...more }));
  const averaged = Math.max(...runs.map((run) => run.averaged));
  return el("section", {}, el("h2", {}, "Training"),
    el("div", { class: "charts" },
      lineChart("Success", [...runs.map((run) => ({ points: run.validations, tint: run.tint })), ...of("train/success", { faint: true })], {
        wide: true, share: true, levels: Object.entries(runs[0].baselines).map(([name, each]) => [name, each.success]),
        legend: [el("span", { class: "soft" }, `Held out, with its 95% interval. Faint: training.${Object.keys(runs[0].baselines).length ? " Dashed: baselines." : ""}`)] }),
      lineChart("Reward", of("train/score")), lineChart("Reward spread", of("filter/spread")),
      lineChart("Entropy", of("policy/entropy")), lineChart("Log-prob gap", of("logprob_gap")),
      lineChart("Variance that the critic explains", of("value/explained_variance")),
      lineChart("Imitation loss", of("imitation/loss")), lineChart("KL from the teacher", of("distill/kl")),
      lineChart("KL from the reference", [...of("kl/reward"), ...of("kl/loss")]),
      lineChart("Reply tokens", of("train/reply_tokens")),
      [...new Set(runs.flatMap((run) => run.own))].map((name) => lineChart(name, of(name))),
      lineChart("Seconds per step", [...of("time/learn"), ...of("time/sample", { faint: true })],
        { legend: [el("span", { class: "soft" }, "Learning. Faint: sampling.")] }),
      el("div", { class: "card time" }, el("h3", {}, "Where the time went"), runs.map((run) => [
        runs.length > 1 && el("div", { style: "margin-top:8px" }, key(run.name, run.tint)),
        shares(Object.entries(run.seconds).map(([name, seconds], n) => [name.replace("_", " "), seconds, colour(n + 1)]), duration)]))),
    averaged > 1 && el("p", { class: "soft" }, `Each point is the mean of up to ${averaged} steps.`));
}

{
  const folders = JSON.parse(document.getElementById("data").textContent).map((folder, n) => ({ ...folder, tint: colour(n) }));
  const title = folders.length > 1 ? `${folders.length} results side by side` : folders[0].name;
  document.title = `${title} · ragenv`;
  build(document.querySelector("main"), {}, [
    el("div", { class: "soft" }, "ragenv report"), el("h1", {}, title),
    el("div", { class: "stack" }, folders.map((folder) => el("div", { class: "card summary" },
      folders.length > 1 && el("h3", { class: "key", style: `--colour:${folder.tint}` }, folder.result?.player ?? folder.name),
      folder.kind === "run" ? runSummary(folder) : evaluationSummary(folder)))),
    curves(folders.filter((folder) => folder.kind === "run")), episodeBrowser(folders),
  ]);
}
