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

const COLOURINGS = {
  "log-prob": (turn, n) => [turn.logprobs[n], "var(--c1)", 1 - Math.exp(turn.logprobs[n])],
  advantage: (turn, n) => signed(turn.advantages[n], 2),
  reward: (turn, n) => signed(n === turn.tokens.length - 1 ? turn.reward + turn.penalty : 0, 1),
  mask: () => [1, "var(--c0)", 0.6],
};

function signed(value, full) {
  if (value === undefined) return ["not recorded", "var(--soft)", 0];
  return [value, value < 0 ? "var(--bad)" : "var(--good)", value && 0.25 + 0.75 * Math.min(1, Math.abs(value) / full)];
}

function tokens(turn, colouring) {
  return el("pre", { class: "reply" }, colouring === "mask" && el("span", { class: "masked" }, turn.prompt),
    turn.tokens.map((text, n) => {
      const [value, tint, strength] = COLOURINGS[colouring](turn, n);
      const background = `color-mix(in srgb, ${tint} ${Math.round(55 * strength)}%, transparent)`;
      return el("span", { class: "token", style: `background:${background}`, title: `${colouring} ${value}` }, text);
    }));
}

function choice(label, options, chosen, change) {
  return el("label", { class: "soft" }, label,
    el("select", { name: label, onchange: (event) => change(event.target.selectedIndex) },
      options.map((option, n) => el("option", { selected: n === chosen && "" }, option))));
}

const labelled = (label, content) => el("div", {}, el("div", { class: "soft" }, label), content);
const outcome = (episode) => el("span", { class: `outcome ${episode.outcome}` }, episode.outcome);

function episodeBrowser(folders) {
  folders = folders.filter((folder) => folder.batches.length);
  if (!folders.length) return null;
  const state = { folder: 0, batch: 0, tag: 0, outcome: 0, episode: null, turn: 0, colouring: 0, groupOpen: false };
  const root = el("section");

  function set(changes) {
    const scrolled = root.querySelector(".list")?.scrollTop, focused = document.activeElement?.getAttribute("name");
    Object.assign(state, changes);
    render();
    root.querySelector(".list").scrollTop = scrolled;
    [...root.querySelectorAll("[name]")].find((node) => node.name === focused)?.focus({ preventScroll: true });
  }

  function turnView(episode) {
    const turn = episode.turns[state.turn], shown = turn ?? episode.last, names = Object.keys(COLOURINGS);
    const lacks = names[state.colouring] === "advantage" && !turn?.advantages.length;
    return el("div", { class: "turn" }, shown.picture && board(shown.picture), el("div", { class: "stack" },
      shown.observation && labelled("Observation", el("pre", { class: "observation" }, shown.observation)),
      turn && labelled(`Reply · reward ${turn.reward}${turn.penalty ? `, penalty ${turn.penalty}` : ""}`,
        turn.tokens.length ? tokens(turn, names[state.colouring]) : el("pre", { class: "reply" }, turn.text)),
      turn?.results.map((result, n) => turn.actions[n].startsWith("{") && [
        labelled("Tool call", el("pre", {}, turn.actions[n])), labelled("Result", el("pre", { class: "result" }, result))]),
      turn?.tokens.length > 0 && el("div", { class: "row" },
        choice("Colour tokens by", names, state.colouring, (colouring) => set({ colouring })),
        lacks && el("span", { class: "soft" }, "Only training episodes have advantages.")),
      !turn && el("div", { class: "soft" }, `Ended: ${episode.ending.replace("_", " ")}.`),
      !turn && episode.error && el("pre", { class: "error" }, episode.error)));
  }

  function detail(episode, batch) {
    const members = batch.episodes.filter((other) => other.group === episode.group && other.tag === episode.tag);
    const count = episode.turns.length, go = (turn) => () => set({ turn });
    return el("div", { class: "card stack detail" },
      el("div", { class: "row" }, el("h3", {}, `${episode.tag} · ${episode.task}${episode.seat === null ? "" : ` · seat ${episode.seat}`}`), outcome(episode),
        el("span", { class: "soft" }, `score ${episode.score}`),
        Object.entries(episode.metrics).map(([name, value]) => el("span", { class: "soft part" }, `${name} ${value}`))),
      el("div", { class: "row" },
        el("button", { name: "back", disabled: !state.turn && "", onclick: go(state.turn - 1) }, "← Back"),
        el("button", { name: "next", disabled: state.turn === count && "", onclick: go(state.turn + 1) }, "Next →"),
        el("span", { class: "soft place" }, state.turn < count ? `Turn ${state.turn + 1} of ${count}` : "The end")),
      turnView(episode),
      episode.reference && labelled("Reference answer", el("pre", {}, episode.reference)),
      episode.instructions && el("details", {}, el("summary", { class: "soft" }, "Instructions"), el("pre", {}, episode.instructions)),
      members.length > 1 && el("details", { class: "group", open: state.groupOpen && "", ontoggle: (event) => { state.groupOpen = event.target.open; } },
        el("summary", { class: "soft" }, `Compare the ${members.length} episodes of this task`),
        members.map((other) => el("button", { class: "member", "aria-pressed": String(other === episode), onclick: () => set({ episode: other, turn: 0, outcome: 0 }) },
          outcome(other), el("span", {}, String(other.score)),
          el("span", { class: "soft" }, other.turns.map((turn) => turn.actions.join(" ") || "(none)").join(" › "))))));
  }

  function render() {
    const folder = folders[state.folder], batch = folder.batches[state.batch];
    const options = (name) => ["all", ...new Set(batch.episodes.map((episode) => episode[name]))];
    const passes = (episode, name) => !state[name] || episode[name] === options(name)[state[name]];
    const listed = batch.episodes.filter((episode) => passes(episode, "tag") && passes(episode, "outcome"));
    if (!listed.includes(state.episode)) Object.assign(state, { episode: listed[0], turn: 0 });
    const notes = [
      batch.episodes.length < batch.total && `the first ${batch.episodes.length} of these ${batch.total} episodes`,
      folder.batches.length < folder.allBatches && `${folder.batches.length} of ${folder.allBatches} saved batches`,
    ].filter(Boolean);
    root.replaceChildren(el("h2", {}, "Episodes"),
      el("div", { class: "row" },
        folders.length > 1 && choice("From", folders.map((each) => each.name), state.folder, (n) => set({ folder: n, batch: 0, tag: 0, outcome: 0 })),
        folder.kind === "run" && choice("Step", folder.batches.map((each) => each.label), state.batch, (n) => set({ batch: n, tag: 0, outcome: 0 })),
        choice("Tag", options("tag"), state.tag, (tag) => set({ tag })),
        choice("Outcome", options("outcome"), state.outcome, (n) => set({ outcome: n }))),
      el("div", { class: "browser" },
        el("div", { class: "card list" }, listed.length ? listed.map((episode) =>
          el("button", { "aria-pressed": String(episode === state.episode), onclick: () => set({ episode, turn: 0 }) },
            outcome(episode), el("span", { class: "soft" }, `${episode.turns.length} turn${episode.turns.length === 1 ? "" : "s"}`),
            el("span", {}, String(episode.score)))) : el("p", { class: "soft" }, "No episode matches.")),
        state.episode && detail(state.episode, batch)),
      el("p", { class: "soft sample" }, notes.length > 0 && `This is a sample: ${notes.join(", and ")}. The folder has them all.`));
  }

  render();
  return root;
}
