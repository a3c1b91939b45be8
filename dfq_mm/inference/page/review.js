// The list of cases, the controls and the keys.

const $ = id => document.getElementById(id);
const review = JSON.parse($("review").textContent);
const cases = review.cases.map((item, number) => ({ ...item, number }));
const decisions = new Decisions(cases, review.verdict_of_word);
const viewer = new Viewer($("panels"), review.structures);

const FILTERS = {
  "All cases": () => true,
  "Undecided": item => !["accept", "reject"].includes(decisions.of(item).verdict),
  "Accepted": item => decisions.of(item).verdict === "accept",
  "Rejected": item => decisions.of(item).verdict === "reject",
  "Flagged": item => item.flags.length > 0,
  "Worth labelling": item => item.label_first,
  "Audit sample": item => item.audit,
};
// The list grows by so many rows as it is scrolled, so that any number of cases opens at once.
const ROWS = 100;
let current = null, listed = [], probabilities = {};

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function say(text) {
  Object.assign($("message"), { textContent: text, hidden: false });
}

// Red up to 0.5, amber at 0.75, green from 0.95, and darker as it falls. A rank has no colour.
function confidenceBadge({ confidence, number }, inFull = false) {
  const badge = element("span", { className: "confidence" });
  if (!review.calibrated) {
    badge.append(inFull ? `Rank ${number + 1} of ${cases.length}, from the least confident` : `#${number + 1}`);
    return badge;
  }
  const level = clamp((confidence - 0.5) / 0.45, 0, 1);
  badge.append((inFull ? "Confidence " : "") + confidence.toFixed(2));
  badge.style.background = `hsl(${130 * level ** 1.8} ${90 - 35 * level}% ${64 + 10 * level}%)`;
  return badge;
}

function tags(item, short) {
  return [
    item.audit && ["audit", `audit sample, case ${item.audit}`, `audit ${item.audit}`],
    item.label_first && ["", "worth labelling", "label"],
    item.flags.length && ["flagged", "flagged", "⚑"],
  ].filter(Boolean).map(([kind, title, brief]) =>
    element("span", { className: `tag ${kind}`, title }, short ? brief : title));
}

function listRow(item) {
  const { verdict } = decisions.of(item), mark = { accept: "✓", reject: "✗" }[verdict] ?? "";
  const row = element(
    "li", { className: item.audit ? "audit" : "", title: item.input, onclick: () => select(item) },
    element("span", { className: `verdict ${verdict}` }, mark),
    element("span", { className: "name" }, element("bdi", {}, item.name)),
    ...tags(item, true), confidenceBadge(item));
  row.setAttribute("aria-current", item === current);
  return row;
}

function listUpTo(count) {
  for (const item of listed.slice($("cases").children.length, count)) $("cases").append(listRow(item));
}

function refreshRow(item) {
  $("cases").children[listed.indexOf(item)]?.replaceWith(listRow(item));
}

// A case stays listed until the filter changes, so that deciding does not move the list.
function applyFilter() {
  const words = $("words").value.toLowerCase(), passes = FILTERS[$("filter").value];
  const text = item => [item.name, item.input, item.output, ...item.flags, decisions.of(item).note].join("\n");
  listed = cases.filter(item => passes(item) && text(item).toLowerCase().includes(words));
  if (passes === FILTERS["Audit sample"]) listed.sort((one, other) => one.audit - other.audit);
  $("cases").replaceChildren();
  select(listed.includes(current) ? current : listed[0]);
  showTally();
}

function showTally() {
  const count = name => cases.filter(FILTERS[name]).length, unsaved = decisions.unsaved.length;
  for (const option of $("filter").options) option.text = `${option.value} (${count(option.value)})`;
  $("tally").textContent = `Cases: ${cases.length}, least confident first. ` +
    ["Flagged", "Accepted", "Rejected"].map(name => `${name}: ${count(name)}.`).join(" ");
  $("unsaved").textContent = unsaved ? `Not yet in the table: ${unsaved}` : "";
  if (!decisions.areStored) say("This browser keeps nothing for this page. Save the table before you close it.");
}

const findingsOf = label => review.classes.filter(name => label.split(review.joint).includes(name));
const labelOf = names => names.join(review.joint) || review.no_finding;

function knownLabel(text) {
  const known = name => {
    const same = review.classes.includes(name) ? [name] : review.classes.filter(c => squeeze(c) === squeeze(name));
    if (same.length !== 1) throw Error(`"${name}" is not one of this model's labels.`);
    return same[0];
  };
  if (!review.multi_label || review.classes.includes(text)) return known(text);
  if (squeeze(text) === squeeze(review.no_finding)) return review.no_finding;
  const names = text.split(text.includes(review.joint) ? review.joint : /[,;]/);
  return labelOf(findingsOf(labelOf(names.map(name => known(name.trim())))));
}

// A classifier's classes. To choose another than the predicted is to reject that.
function showLabels({ label }) {
  const chosen = review.multi_label ? findingsOf(label || current.output) : [label || current.output];
  const type = review.multi_label ? "checkbox" : "radio";
  $("labels").replaceChildren(...review.classes.map(name => element(
    "label", {}, element("input", { type, name: "label", value: name, checked: chosen.includes(name) }),
    ` ${name} `, element("span", { className: "aside" }, probabilities[name]?.toFixed(2) ?? ""))));
  if (review.classes.length) $("labels").prepend(element("b", {}, `Predicted: ${current.output}. Correct:`));
}

function showDecision() {
  const decision = decisions.of(current);
  for (const id of ["accept", "reject"]) $(id).setAttribute("aria-pressed", decision.verdict === id);
  if ($("note").value !== decision.note) $("note").value = decision.note;
  $("decision").disabled = !current.prediction;
  showLabels(decision);
}

function decide(changes) {
  if (!current?.prediction) return;
  decisions.change(current, changes);
  showDecision();
  refreshRow(current);
  showTally();
}

function advice(item) {
  if (!item.prediction) return "Predict this scan into the folder again, to look through it and decide on it.";
  const task = review.structures.length ? "Correct its mask in an editor, however good it looks" : "Accept or reject it";
  if (item.audit) return `Drawn at random for the audit. ${task}.`;
  if (item.label_first) return "One of the least confident cases, and worth correcting for fine-tuning.";
  return "";
}

// The page may still be loading. A view is whole once something follows it.
async function viewOf(item) {
  while (document.readyState === "loading" && !$(`view-${item.number}`)?.nextSibling) {
    await new Promise(resolve => setTimeout(resolve, 20));
  }
  return JSON.parse($(`view-${item.number}`).textContent);
}

async function select(item) {
  const before = current;
  current = item;
  document.querySelector("main").hidden = !item;
  if (!item) return;
  listUpTo(listed.indexOf(item) + ROWS);
  [before, item].forEach(refreshRow);
  $("cases").children[listed.indexOf(item)].scrollIntoView({ block: "nearest" });
  $("previous").disabled = item === listed[0];
  $("next").disabled = item === listed.at(-1);
  if (item === before) return showDecision();
  location.replace(`#${item.prediction ?? ""}`);
  $("name").textContent = item.name;
  $("tags").replaceChildren(...tags(item, false));
  $("confidence").replaceChildren(confidenceBadge(item, true));
  $("flags").replaceChildren(...item.flags.map(flag => element("li", {}, `${flag}.`)));
  Object.assign($("advice"), { textContent: advice(item), hidden: !advice(item) });
  probabilities = {};
  showDecision();
  viewer.show(null);
  $("details").textContent = "Loading…";
  try {
    const view = await viewOf(item), volume = view.image ? await decoded(view) : null;
    if (item === current) showView(view, volume);
  } catch (error) {
    if (item === current) $("details").textContent = `This case cannot be shown: ${error.message}`;
  }
}

function showView(view, volume) {
  probabilities = view.probabilities;
  showDecision();
  const channels = Array.from({ length: view.channels }, (_, n) => review.channels[n] ?? `${n + 1}`);
  $("channel").replaceChildren(...channels.map(name => new Option(`Channel ${name}`)));
  viewer.channel = $("channel").selectedIndex = viewer.channel % view.channels;
  $("channel").hidden = view.channels < 2;
  $("planes").hidden = !volume?.isVolume;
  $("outlines").parentNode.hidden = !view.mask;
  $("uncertainty").parentNode.hidden = !view.uncertainty;
  const found = review.structures.filter(({ members }) => members.some(member => volume?.present[member]));
  $("legend").replaceChildren(...found.map(({ name, colour, members }) => element(
    "button", { title: "Go to it", onclick: () => viewer.goTo(members) },
    element("i", { style: `background: ${colour}` }),
    name + (current.volumes[name] ? ` ${current.volumes[name].toFixed(1)} ml` : ""),
    ...(current.confidences[name] ? [" ", confidenceBadge({ confidence: current.confidences[name] })] : []))));
  const grid = shape => shape.filter(side => side > 1).reverse().join(" × ");
  const isReduced = `${view.shape}` !== `${view.scan_shape}`;
  $("details").textContent = `${current.input} → ${current.output}` +
    (isReduced ? ` · Reduced from ${grid(view.scan_shape)} to ${grid(view.shape)} to fit this page` : "");
  viewer.show(volume);
  showPlane(viewer.main);
}

function showPlane(axis) {
  if (!viewer.volume?.isVolume) return;
  viewer.main = axis;
  [...$("planes").children].forEach((button, n) => button.setAttribute("aria-pressed", n === axis));
  viewer.draw();
}

function step(by) {
  const item = listed[listed.indexOf(current) + by];
  if (item) select(item);
}

function applySwitches() {
  const channel = Math.max($("channel").selectedIndex, 0);
  Object.assign(viewer, { outlines: $("outlines").checked, uncertainty: $("uncertainty").checked, channel });
  viewer.draw();
}

const CLICKS = {
  "previous": () => step(-1),
  "next": () => step(1),
  "accept": () => decide({ verdict: "accept", label: "" }),
  "reject": () => decide({ verdict: "reject" }),
  // Said in so many words, since an earlier table may still hold the decision.
  "clear": () => decisions.of(current).verdict && decide({ verdict: "undecided", label: "" }),
  "zoom-in": () => viewer.volume && viewer.zoom(1.25),
  "zoom-out": () => viewer.volume && viewer.zoom(0.8),
  "zoom-fit": () => (viewer.fit(), viewer.draw()),
  "open": () => $("table").click(),
  "save": () => {
    decisions.save(review.table);
    say(`Move the downloaded ${review.table} into this page's folder. It holds only the decisions shown here. ` +
      "If the folder has a table with others, keep both, or open that table and save again.");
    showTally();
  },
};
const press = id => () => $(id).click();
const scrollSlices = steps => () => viewer.volume && viewer.scroll(steps);
const KEYS = {
  arrowleft: press("previous"), arrowright: press("next"),
  arrowup: scrollSlices(1), arrowdown: scrollSlices(-1), pageup: scrollSlices(10), pagedown: scrollSlices(-10),
  1: () => showPlane(0), 2: () => showPlane(1), 3: () => showPlane(2),
  "+": press("zoom-in"), "=": press("zoom-in"), "-": press("zoom-out"), 0: press("zoom-fit"),
  o: press("outlines"), u: press("uncertainty"), a: press("accept"), r: press("reject"), x: press("clear"),
  n: () => $("note").focus(),
  c: () => {
    $("channel").selectedIndex = (viewer.channel + 1) % $("channel").length;
    applySwitches();
  },
};

for (const [id, action] of Object.entries(CLICKS)) $(id).onclick = action;
[...$("planes").children].forEach((button, axis) => (button.onclick = () => showPlane(axis)));
$("tools").onchange = applySwitches;
$("words").oninput = $("filter").onchange = applyFilter;
$("note").oninput = () => decide({ note: $("note").value });
$("labels").onchange = () => {
  const label = labelOf([...$("labels").querySelectorAll(":checked")].map(input => input.value));
  decide(label === current.output ? { verdict: "undecided", label: "" } : { verdict: "reject", label });
};
$("cases").onscroll = ({ target }) => {
  if (target.scrollTop + 2 * target.clientHeight > target.scrollHeight) listUpTo(target.children.length + ROWS);
};
$("table").onchange = async ({ target }) => {
  const [file] = target.files;
  try {
    const [taken, others] = await decisions.open(file, knownLabel);
    say(`Rows taken from ${file.name}: ${taken}.` + (others ? ` Left out, as about other predictions: ${others}.` : ""));
  } catch (error) {
    say(`${file.name} was not opened. ${error.message}`);
  }
  target.value = "";
  applyFilter();
};
onkeydown = event => {
  const { key, target } = event;
  if (key === "Escape") return target.blur();
  const isTyping = target.matches("textarea, [type=search]"), action = KEYS[key.toLowerCase()];
  const isChoosing = target.matches("select") && (key === "ArrowUp" || key === "ArrowDown");
  if (!action || !current || isTyping || isChoosing || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
};
// Another tab has decided on something.
addEventListener("storage", () => (decisions.restore(), applyFilter()));
onbeforeunload = event => (decisions.areStored || !decisions.unsaved.length ? undefined : event.preventDefault());

$("filter").append(...Object.keys(FILTERS).map(name => new Option(name, name)));
listed = cases;
select(cases.find(item => `#${item.prediction}` === location.hash) ?? cases[0]);
applySwitches();
showTally();
