// Each case's decision: kept in the browser as it is made, and saved as a table on request.

const COLUMNS = ["input", "decision", "label", "note", "prediction"];
// As in the other tables, an apostrophe keeps a spreadsheet from taking text for a formula.
const FORMULA = /^'*(?:[\t\r\n]|\s*[=+\-@＝＋－＠])/;

const squeeze = text => text.normalize("NFKC").toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "");

class Decisions {
  // False once the browser has refused to store one.
  areStored = true;
  #made = new Map();

  // A case's `decided` is its row in the folder's table, as that was when the page was written.
  constructor(cases, verdictOfWord) {
    this.cases = cases.filter(item => item.prediction);
    this.verdictOfWord = new Map(Object.entries(verdictOfWord));
    this.restore();
  }

  restore() {
    try {
      for (const item of this.cases) {
        const made = JSON.parse(localStorage.getItem(`dfq-mm ${item.prediction}`));
        // A table that has changed since this was saved knows better.
        const isOutdated = made?.saved && item.decided && made.before !== JSON.stringify(item.decided);
        if (made && !isOutdated) this.#made.set(item, made);
      }
    } catch {
      this.areStored = false;
    }
  }

  of(item) {
    return { verdict: "", label: "", note: "", saved: true, ...(this.#made.get(item) ?? item.decided) };
  }

  change(item, changes) {
    const made = { ...this.of(item), saved: false, ...changes, before: JSON.stringify(item.decided) };
    this.#made.set(item, made);
    try {
      localStorage.setItem(`dfq-mm ${item.prediction}`, JSON.stringify(made));
    } catch {
      this.areStored = false;
    }
  }

  get unsaved() {
    return this.cases.filter(item => !this.of(item).saved);
  }

  // Every case has a row, so that it can be decided on in a spreadsheet too.
  save(name) {
    const cell = text => `"${(FORMULA.test(text) ? "'" : "") + text.replaceAll('"', '""')}"`;
    const rows = this.cases.map(item => {
      const { verdict, label, note } = this.of(item);
      return [item.input, verdict, label, note, item.prediction].map(cell);
    });
    const text = ["\ufeff" + COLUMNS, ...rows, ""].join("\r\n");
    const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
    Object.assign(document.createElement("a"), { href, download: name }).click();
    for (const item of this.unsaved) this.change(item, { saved: true });
  }

  // Takes over a table's filled rows, all or none. Returns how many, and how many are not of this page.
  async open(file, knownLabel) {
    const byId = new Map(this.cases.map(item => [item.prediction, item]));
    const rows = (await readTable(file)).filter(row => row.decision || row.label || row.note);
    const changes = rows.filter(row => byId.has(row.prediction.toLowerCase())).map(row => {
      const item = byId.get(row.prediction.toLowerCase()), word = squeeze(row.decision);
      const isBlank = /^[-–— ]*$/.test(row.decision);
      if (!isBlank && !this.verdictOfWord.has(word)) throw Error(`"${row.decision}" is no decision.`);
      const label = row.label && knownLabel(row.label), differs = label && label !== item.output;
      const verdict = this.verdictOfWord.get(word) ?? (differs ? "reject" : label && "accept");
      if (verdict === "accept" && differs) throw Error(`${item.name} is accepted, but has another label.`);
      return [item, { verdict, label: differs ? label : "", note: row.note, saved: true }];
    });
    for (const [item, change] of changes) this.change(item, change);
    return [changes.length, rows.length - changes.length];
  }
}

function decodedText(bytes) {
  if (bytes[0] === 0xff) return new TextDecoder("utf-16").decode(bytes);
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch {
    return new TextDecoder("windows-1252").decode(bytes);
  }
}

// The rows below the header, by column. The separator is the one that gives a header.
async function readTable(file) {
  const text = decodedText(new Uint8Array(await file.arrayBuffer())) + "\n";
  for (const separator of ",;\t") {
    const cells = new RegExp(`(?:"((?:[^"]|"")*)"|([^${separator}\r\n]*))(${separator}|\r\n?|\n)`, "g");
    const rows = [[]];
    for (const [, quoted, plain, end] of text.matchAll(cells)) {
      const cell = (quoted?.replaceAll('""', '"') ?? plain).trim();
      rows.at(-1).push(cell[0] === "'" && FORMULA.test(cell) ? cell.slice(1) : cell);
      if (end !== separator) rows.push([]);
    }
    const places = row => COLUMNS.map(name => row.findIndex(cell => squeeze(cell).replace(/s$/, "") === name));
    const named = (row, at) => Object.fromEntries(COLUMNS.map((name, n) => [name, row[at[n]] ?? ""]));
    const top = rows.findIndex(row => ["decision", "prediction"].every(name => named(row, places(row))[name]));
    if (top >= 0) return rows.slice(top + 1).map(row => named(row, places(rows[top])));
  }
  throw Error('It needs the columns decision and prediction, and to be saved as "CSV UTF-8".');
}
