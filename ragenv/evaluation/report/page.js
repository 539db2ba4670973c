// The page: the comparison, a summary of each folder, the runs' curves, and the episodes.

const MOST_RUNS_AT_ONCE = 6;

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
  const stages = atStart.map((row, n) => [run.warmed && n === atStart.length - 1 ? "After the warm start" : "Validation, before", row]);
  if (run.best && run.best !== latest[0]) stages.push([`Best, step ${run.best}`, run.validations.find(([step]) => step === run.best)]);
  if (latest?.[0]) stages.push([`Validation, step ${latest[0]}`, latest]);
  const baselines = Object.entries(run.baselines).map(([name, { success }]) => `${name} ${percent(success)}`);
  return [
    el("div", { class: "figures" },
      stages.map(([label, [, rate, low, high]]) => figure(label, percent(rate), interval(low, high))),
      memoryFigures(run.seen, run.baselines),
      run.test && figure("Test", percent(run.test.success), interval(run.test.ci_low, run.test.ci_high)),
      figure("Steps", String(run.steps), run.steps < run.plannedSteps && `of ${run.plannedSteps}${run.isFinished ? "" : ", unfinished"}`),
      figure("Time", duration(Object.values(run.seconds).reduce((a, b) => a + b)))),
    baselines.length > 0 && el("div", { class: "soft note baselines" }, `Baselines on its validation tasks: ${baselines.join(", ")}.`),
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
      k > 1 && figure(`pass@${k}`, percent(passed), "any try wins"),
      k > 1 && result.pass_hat_k && figure(`pass^${k}`, percent(result.pass_hat_k[k]), "all tries win"),
      figure("Episodes", String(result.episodes), `${result.tasks} tasks`),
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

// The task, model, recipe and seed, as far as all of `folders` have the same.
function describe(folders) {
  const facts = ({ kind, task, model, recipe, seed, result }) =>
    (kind === "run" ? { Task: task, Model: model, Recipe: recipe, Seed: seed } : { Task: result?.env, Player: result?.player });
  const [first = {}, ...others] = folders.map(facts);
  return el("div", { class: "row soft facts" }, Object.entries(first)
    .filter(([label, value]) => value != null && value !== "" && others.every((other) => other[label] === value))
    .map(([label, value]) => el("span", {}, `${label} `, el("b", {}, String(value)))));
}

function summary(folder, isOneOfSeveral) {
  return el("div", { class: "card summary" },
    isOneOfSeveral && el("div", { class: "row" }, el("h3", { class: "key", style: `--colour:${folder.tint}` }, folder.name),
      describe([folder]), folder.link && el("a", { class: "soft", href: folder.link }, "Its own page")),
    folder.kind === "run" ? runSummary(folder) : evaluationSummary(folder));
}

function successChart(runs, named) {
  const levels = baselineLevels(runs), isAlone = runs.length === 1;
  const haveOtherTasks = new Set(runs.map((run) => run.group?.table)).size > 1;
  return lineChart("Success", [
    ...runs.map((run) => ({ name: isAlone ? "validation" : run.name, points: run.validations, tint: run.tint, best: run.best })),
    ...(runs.length <= 2 ? named("train/success", "training", true) : []),
  ], {
    size: "wide", share: true, levels: levels.filter((level) => !level.owner || runs.length <= 3),
    note: ["Validation, with its 95% interval and a ring at the best step.", levels.length > 0 && "Dashed lines are baselines.",
      haveOtherTasks && "These runs were not scored on the same tasks."].filter(Boolean).join(" "),
  });
}

function curves(runs) {
  if (!runs.length) return null;
  const of = (metric, part, faint) => runs.map((run) =>
    ({ name: [runs.length > 1 && run.name, part].filter(Boolean).join(", "), points: run.curves[metric], tint: run.tint, faint }));
  const averaged = Math.max(...runs.map((run) => run.averaged));
  return el("section", {}, el("h2", {}, "Training"),
    el("div", { class: "charts" }, successChart(runs, of),
      lineChart("Reward", of("train/score")), lineChart("Reward spread", of("filter/spread")),
      lineChart("Entropy", of("policy/entropy")), lineChart("Log-prob gap", of("logprob_gap")),
      lineChart("Variance that the critic explains", of("value/explained_variance")),
      lineChart("Imitation loss", of("imitation/loss")), lineChart("KL from the teacher", of("distill/kl")),
      lineChart("KL from the reference", [...of("kl/reward", "in the reward"), ...of("kl/loss", "in the loss")]),
      lineChart("Reply tokens", of("train/reply_tokens")),
      [...new Set(runs.flatMap((run) => run.own))].map((name) => lineChart(name, of(name))),
      lineChart("Seconds per step", [...of("time/learn", "learning"), ...of("time/sample", "sampling", true)]),
      el("div", { class: "card time" }, el("h3", {}, "Where the time went"), runs.map((run) => [
        runs.length > 1 && el("div", { style: "margin-top:8px" }, key(run.name, run.tint)),
        shares(Object.entries(run.seconds).map(([name, seconds], n) => [name.replace("_", " "), seconds, colour(n + 1)]), duration)]))),
    averaged > 1 && el("p", { class: "soft" }, `A point of a training curve is the mean of up to ${averaged} steps. Validations are not averaged.`));
}

// The summaries and curves. Of many folders, the reader chooses a few.
function folderViews(folders, groups) {
  const root = el("section"), views = new Map();
  const members = (group) => folders.filter((folder) => folder.group === group);
  if (folders.length > MOST_RUNS_AT_ONCE) {
    views.set("The first of each group", groups.map((group) => members(group)[0]));
    for (const group of groups.filter((each) => each.members.length > 1)) {
      views.set(`The seeds of ${group.name}${views.has(`The seeds of ${group.name}`) ? `, from ${group.members[0]}` : ""}`, members(group));
    }
  }

  function render(name) {
    place.view = name;
    const chosen = views.get(name) ?? [...views.values()][0] ?? folders;
    const isOnePerGroup = new Set(chosen.map((folder) => folder.group)).size === chosen.length;
    // Runs take the colours after the groups', so that a run is not taken for another group.
    const shown = chosen.map((folder, n) => ({ ...folder, tint: (isOnePerGroup && folder.group?.tint) || colour(groups.length + n) }));
    redraw(root, groups.length > 0 && el("h2", {}, "One by one"),
      el("div", { class: "stack" }, views.size > 1 && el("div", { class: "row" }, choice("Show", [...views.keys()], name, render)),
        shown.map((folder) => summary(folder, groups.length > 0))),
      curves(shown.filter((folder) => folder.kind === "run")));
  }

  render(place.view);
  return root;
}

{
  const data = JSON.parse(document.getElementById("data").textContent), { folders } = data;
  // A batch gets its own images, since the reader may keep it after a later page has dropped it.
  for (const batch of folders.flatMap((folder) => folder.batches)) {
    batch.images = Object.fromEntries(batch.images.map((id) => [id, data.images[id]]));
  }
  const groups = data.tables.flatMap((table) => table.rows.map((row) => Object.assign(row, { table })));
  // Colours follow the order of the folders, so they stay put when the ranking changes.
  const isMember = (folder, { members }) => members.includes(folder.name) || members.includes(folder.result?.player);
  const position = (group) => [...folders, null].findIndex((folder) => !folder || isMember(folder, group));
  groups.sort((a, b) => position(a) - position(b)).forEach((group, n) => Object.assign(group, { tint: colour(n), dashed: n >= COLOURS }));
  for (const folder of folders) folder.group = groups.find((group) => group.members.includes(folder.name));

  const runs = folders.filter((folder) => folder.kind === "run");
  const kind = runs.length === folders.length ? "run" : "result";
  const title = folders.length === 1 ? folders[0].name : folders.length ? `${counted(folders.length, kind)} compared` : "No results yet";
  document.title = `${title} · ragenv`;
  build(document.querySelector("main"), {}, [
    el("header", {}, el("div", { class: "row top" }, el("span", { class: "soft" }, "ragenv report"), liveStatus(data.live)),
      el("h1", {}, title), describe(folders)),
    comparison(data, runs), folders.length > 0 && folderViews(folders, groups), episodeBrowser(folders),
  ]);
  returnToPlace();
}
