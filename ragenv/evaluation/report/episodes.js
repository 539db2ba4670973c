// The episode browser.

// A picture has one character per cell: # wall, . target, $ box, * both, @ player, + on a target,
// o hole and x the player in one.
function board(picture) {
  const rows = picture.split("\n"), width = Math.max(...rows.map((row) => row.length));
  return svg("svg", { viewBox: `0 0 ${width} ${rows.length}`, role: "img", "aria-label": "The board", class: "board" },
    rows.map((row, y) => [...row].map((cell, x) => {
      const square = (inset, more) => svg("rect", { x: x + inset, y: y + inset, width: 1 - 2 * inset, height: 1 - 2 * inset, ...more });
      const disc = (r, more) => svg("circle", { cx: x + 0.5, cy: y + 0.5, r, ...more });
      return [
        square(0.02, { rx: 0.08, fill: cell === "#" ? "var(--wall)" : "var(--floor)" }),
        ".+".includes(cell) && disc(0.36, { fill: "none", stroke: "var(--good)", "stroke-width": 0.08 }),
        "ox".includes(cell) && disc(0.4, { fill: "var(--wall)" }),
        "$*".includes(cell) && square(0.16, { rx: 0.1, fill: cell === "*" ? "var(--good)" : "var(--box)" }),
        "@+x".includes(cell) && disc(0.26, { fill: "var(--c0)" }),
      ];
    })));
}

// A small image is enlarged by a whole factor, so that its pixels stay square.
function imageView({ url, width, height }) {
  const longest = Math.max(width, height), scale = longest > 512 ? 512 / longest : Math.ceil(160 / longest);
  const label = `An image of ${width} × ${height} pixels`, scaled = (side) => Math.ceil(side * scale);
  return el("img", { src: url, alt: label, title: label, width: scaled(width), height: scaled(height), class: scale > 1 && "enlarged" });
}

// An observation or a result is a list of texts and of `{ image: id }`.
const contentView = (name, parts, images) =>
  el("pre", { class: name }, parts.map((part) => (typeof part === "string" ? part : imageView(images[part.image]))));

const shade = (tint, strength) => `color-mix(in srgb, ${tint} ${Math.round(55 * strength)}%, transparent)`;
const signedShade = (full) => (value) =>
  shade(value < 0 ? "var(--bad)" : "var(--good)", value ? 0.25 + 0.75 * Math.min(1, Math.abs(value) / full) : 0);

// For each way to colour a reply: a token's value, a value's colour, and the values that the legend shows.
const COLOURINGS = {
  "log-prob": {
    value: (turn, n) => turn.logprobs[n], shade: (value) => shade("var(--c1)", 1 - Math.exp(value)),
    legend: [0, -0.5, -1, -3], meaning: "The darker a token, the less likely the model found it.",
  },
  advantage: {
    value: (turn, n) => turn.advantages[n], shade: signedShade(2),
    legend: [-2, -0.5, 0, 0.5, 2], meaning: "Training makes green tokens likelier, and red ones less likely. Only training episodes have advantages.",
  },
  reward: {
    value: (turn, n) => (n === turn.tokens.length - 1 ? (turn.reward ?? 0) + (turn.penalty ?? 0) : 0), shade: signedShade(1),
    legend: [-1, -0.1, 0, 0.1, 1], meaning: "A turn's reward and penalty are shown on its last token.",
  },
  mask: {
    value: () => 1, shade: (value) => shade("var(--c0)", 0.6 * value),
    legend: [0, 1], meaning: "The model sampled the tokens marked 1. Those of the prompt have 0.",
  },
};

const ENDINGS = {
  terminated: "The environment ended it",
  truncated: "It met the environment's own limit on steps",
  action_limit: "It used all of its actions",
  turn_limit: "It used all of its turns",
  context_limit: "The next prompt would have been too long",
  reply_limit: "The agent gave up",
};

function ending({ outcome, ending: how, turns }) {
  if (outcome === "won") return "The episode was won.";
  if (outcome === "outage") return "The environment or a server failed, so the episode is not scored.";
  const cut = turns.findIndex((turn) => turn.isCutOff);
  const cause = cut >= 0 ? ` The reply of turn ${cut + 1} was cut off at its limit of tokens.`
    : outcome === "format" ? " A reply had no valid action, or an invalid one." : "";
  return `The episode was not won. ${ENDINGS[how]}.${cause}`;
}

// A prompt is stored as the number of lines that it shares with the one before, and its other lines.
const wholePrompt = (turns, last) =>
  turns.slice(0, last + 1).reduce((lines, { prompt }) => [...lines.slice(0, prompt.lines), ...prompt.rest], []).join("\n");

// The reply's tokens. A tap or the arrow keys show one's value.
function tokens(turn, name) {
  const colouring = COLOURINGS[name], readout = el("div", { class: "soft value", "aria-live": "polite" });
  const describe = (n) => `${name} ${colouring.value(turn, n) ?? "not recorded"}`;
  let chosen = -1;
  function choose(n) {
    if (n === null) return;
    spans[chosen]?.classList.remove("chosen");
    spans[(chosen = n)].classList.add("chosen");
    readout.textContent = `${JSON.stringify(turn.tokens[n])}: ${describe(n)}`;
  }
  const spans = turn.tokens.map((text, n) => el("span",
    { class: "token", style: `background:${colouring.shade(colouring.value(turn, n) ?? 0)}`, title: describe(n), onclick: () => choose(n) }, text));
  return [el("pre", { class: "reply", tabindex: 0, onkeydown: (event) => choose(moved(event, chosen, spans.length)) }, spans), readout];
}

const labelled = (label, content) => el("div", {}, el("div", { class: "soft" }, label), content);
const outcome = (episode) => el("span", { class: `outcome ${episode.outcome}` }, episode.outcome);

const replyView = (reply, colouring) => (reply.tokens.length ? tokens(reply, colouring) : el("pre", { class: "reply" }, reply.text));

// What was done to make room for a turn.
const cutView = ({ summary }, colouring) => el("div", { class: "cut" }, summary
  ? labelled(`Summary of the earlier turns${summary.isCutOff ? " · cut off" : ""}`, replyView(summary, colouring))
  : el("div", { class: "soft" }, "The history was cut here, to fit the context."));

// Turn `n` of an episode. The one after the last is its end.
function turnView(episode, n, colouring, images) {
  const turn = episode.turns[n], shown = turn ?? episode.last;
  return el("div", { class: "turn" }, el("h4", { class: "place" }, turn ? `Turn ${n + 1} of ${episode.turns.length}` : "The end"),
    shown.picture && board(shown.picture),
    el("div", { class: "stack" },
      turn?.followsCut && cutView(turn, colouring),
      shown.observation.length > 0 && labelled("Observation", contentView("observation", shown.observation, images)),
      turn ? [
        turn.prompt.tokens > 0 && disclosure(`prompt ${n}`, `Prompt: all ${counted(turn.prompt.tokens, "token")} that the model saw`,
          () => el("pre", { tabindex: 0 }, wholePrompt(episode.turns, n))),
        labelled(`Reply · reward ${turn.reward}${turn.penalty ? `, penalty ${turn.penalty}` : ""}${turn.isCutOff ? " · cut off" : ""}`,
          replyView(turn, colouring)),
        turn.results.map((result, call) => (turn.actions[call].startsWith("{") || result.some((part) => part.image)) && [
          labelled("Tool call", el("pre", {}, turn.actions[call])), labelled("Result", contentView("result", result, images))]),
      ] : [el("div", { class: "ending" }, ending(episode)), episode.error && el("pre", { class: "error" }, episode.error)]));
}

function colourLegend(name, set) {
  const { legend, shade: shadeOf, meaning } = COLOURINGS[name];
  return el("div", { class: "row legend" }, choice("Colour tokens by", Object.keys(COLOURINGS), name, (colouring) => set({ colouring })),
    el("div", { class: "soft" }, legend.map((value) => el("span", { class: "swatch", style: `background:${shadeOf(value)}` }, String(value))), el("div", {}, meaning)));
}

// `state.turn` is the one turn that is shown, or null for all of them.
function episodeView(batch, state, set) {
  const episode = batch.episodes[state.episode], count = episode.turns.length;
  const members = [...batch.episodes.entries()].filter(([, other]) => other.group === episode.group && other.tag === episode.tag);
  const step = (name, label, turn) => {
    const exists = turn >= 0 && turn <= count;
    return el("button", { name, "aria-disabled": String(!exists), onclick: () => exists && set({ turn }) }, label);
  };
  const turns = state.turn === null ? [...Array(count + 1).keys()] : [state.turn];
  return el("div", { class: `card stack detail${state.turn === null ? " transcript" : ""}` },
    el("div", { class: "row" }, el("h3", {}, `${episode.tag} · ${episode.task}${episode.seat === null ? "" : ` · seat ${episode.seat}`}`), outcome(episode),
      el("span", { class: "soft" }, `score ${episode.score}`),
      Object.entries(episode.metrics).map(([name, value]) => el("span", { class: "soft part" }, `${name} ${value}`))),
    el("div", { class: "row" }, step("back", "← Back", (state.turn ?? 0) - 1), step("next", "Next →", (state.turn ?? -1) + 1),
      el("button", { name: "all turns", "aria-pressed": String(state.turn === null), onclick: () => set({ turn: state.turn === null ? 0 : null }) }, "All turns")),
    episode.turns.some((turn) => turn.tokens.length) && colourLegend(state.colouring, set),
    turns.map((n) => turnView(episode, n, state.colouring, batch.images)),
    episode.reference && labelled("Reference answer", el("pre", {}, episode.reference)),
    episode.instructions && disclosure("instructions", "Instructions", () => el("pre", {}, episode.instructions)),
    members.length > 1 && disclosure("group", `Compare the ${members.length} episodes of this task`, () => members.map(([n, other]) =>
      el("button", { class: "member", name: `member ${n}`, "aria-pressed": String(other === episode), onclick: () => set({ episode: n, outcome: "all" }) },
        outcome(other), el("span", {}, String(other.score)),
        el("span", { class: "soft" }, other.turns.map((turn) => turn.actions.join(" ") || "(none)").join(" › "))))));
}

// The list is one stop of the Tab key, and the arrow keys move within it.
function episodeList(batch, listed, chosen, set) {
  const press = (event) => {
    const next = moved(event, listed.indexOf(chosen), listed.length, ["ArrowUp", "ArrowDown"]);
    if (next === null) return;
    set({ episode: listed[next] });
    document.querySelector(".list [aria-pressed=true]").focus();
  };
  return el("div", { class: "card list", onkeydown: press }, listed.length ? listed.map((n) => {
    const episode = batch.episodes[n];
    return el("button", { name: `episode ${n}`, tabindex: n === chosen ? 0 : -1, "aria-pressed": String(n === chosen), onclick: () => set({ episode: n }) },
      outcome(episode), el("span", { class: "soft" }, counted(episode.turns.length, "turn")), el("span", {}, String(episode.score)));
  }) : el("p", { class: "soft" }, "No episode matches."));
}

function sampleNote(folder, batch) {
  const notes = [
    batch.episodes.length < batch.total && `the first ${batch.episodes.length} of these ${batch.total} episodes`,
    folder.batches.length < folder.allBatches && `${folder.batches.length} of ${folder.allBatches} saved batches`,
  ].filter(Boolean);
  return el("p", { class: "soft sample" }, notes.length > 0 && `This is a sample: ${notes.join(", and ")}. The folder has them all.`);
}

function episodeBrowser(folders) {
  folders = folders.filter((folder) => folder.batches.length);
  if (!folders.length) return null;
  const unfiltered = { tag: "all", outcome: "all", episode: 0 };
  // Once the reader has touched a batch, the state holds all of it, since a later page may not.
  const state = (place.episodes ??= { folder: null, batch: null, turn: 0, colouring: "log-prob", ...unfiltered });
  const root = el("section"), currentFolder = () => folders.find((each) => each.name === state.folder) ?? folders[0];
  const currentBatch = () => state.batch ?? currentFolder().batches[0];
  const keep = () => Object.assign(state, { folder: currentFolder().name, batch: currentBatch() });
  root.addEventListener("click", keep);

  function set(changes) {
    const scrolled = root.querySelector(".list").scrollTop;
    if ("episode" in changes && state.turn !== null) state.turn = 0;
    Object.assign(keep(), changes);
    render();
    root.querySelector(".list").scrollTop = scrolled;
  }

  function render() {
    const folder = currentFolder(), batch = currentBatch();
    const batches = folder.batches.some(({ label }) => label === batch.label) ? folder.batches : [...folder.batches, batch];
    const filter = (label, name) => choice(label, ["all", ...new Set(batch.episodes.map((episode) => episode[name]))], state[name],
      (value) => set({ [name]: value, episode: state.episode }));
    const listed = [...batch.episodes.keys()].filter((n) => ["tag", "outcome"].every((name) => ["all", batch.episodes[n][name]].includes(state[name])));
    if (!listed.includes(state.episode)) state.episode = listed[0];
    redraw(root, el("h2", {}, "Episodes"),
      el("div", { class: "row" },
        folders.length > 1 && choice("From", folders.map((each) => each.name), folder.name, (name) => set({ folder: name, batch: null, ...unfiltered })),
        folder.kind === "run" && choice("Step", batches.map((each) => each.label), batch.label,
          (label) => set({ batch: batches.find((each) => each.label === label), ...unfiltered })),
        filter("Tag", "tag"), filter("Outcome", "outcome")),
      el("div", { class: "browser" }, episodeList(batch, listed, state.episode, set), listed.length > 0 && episodeView(batch, state, set)),
      sampleNote(folder, batch));
  }

  render();
  return root;
}
