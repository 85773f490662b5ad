const { cells, grids } = JSON.parse(document.getElementById("overview-data").textContent);
const SIGNS = { pass: "✓", xfail: "≈", skip: "○", unsupported: "–" };
const QUIET_STATUSES = ["pass", "unsupported"];
const CHANGE_SIGNS = { "Newly failing": "▼", "No longer measured": "▼", Fixed: "▲" };
const filters = document.getElementById("filters");
let detailLines;
let chosen;

// Text only ever becomes a text node, never markup.
function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) node.append(child);
  return node;
}

function addFilter(name, values) {
  const options = [...new Set(values)].map((value) => make("option", { value }, value));
  if (options.length < (["status", "change", "cause"].includes(name) ? 1 : 2)) return;
  filters.append(make("label", {}, name, make("select", { name }, make("option", { value: "" }, "all"), options)));
}

function cellButton(number) {
  const cell = cells[number];
  const [status] = cell.statuses;
  const button = make("button", { className: cell.fails ? "fails" : status, value: number }, `${status === "unjudged" ? "?" : cell.fails ? "✗" : SIGNS[status]} ${cell.text}`);
  if (cell.heat !== null) button.style.setProperty("--heat", cell.heat);
  if (cell.changes.length) {
    button.classList.add("changed");
    button.append(make("small", {}, `${CHANGE_SIGNS[cell.changes[0]] ?? "◆"} ${cell.changes[0].toLowerCase()}`));
  }
  if (number === chosen) button.ariaPressed = "true";
  return button;
}

function has(cell, name, value) {
  if (name === "change") return value === "any" ? cell.changes.length > 0 : cell.changes.includes(value);
  if (name !== "status") return cell[name] === value;
  return QUIET_STATUSES.includes(value) ? cell.statuses[0] === value : cell.statuses.includes(value);
}

function showGrids() {
  const wanted = [...new FormData(filters)].filter(([, value]) => value);
  const matches = (cell) => wanted.every(([name, value]) => has(cell, name, value));
  const isShown = (number) => number !== null && matches(cells[number]);
  const sections = grids.flatMap((grid) => {
    const rows = grid.rows
      .filter((row) => row.slice(2).some(isShown))
      .map(([backend, layout, ...numbers]) =>
        make("tr", {}, make("th", {}, backend), make("th", {}, layout), numbers.map((number) => make("td", {}, isShown(number) ? cellButton(number) : ""))),
      );
    const head = make("thead", {}, make("tr", {}, ["backend", "layout", ...grid.dtypes].map((name) => make("th", {}, name))));
    return rows.length ? [make("section", {}, make("h2", {}, grid.title), make("table", {}, head, make("tbody", {}, rows)))] : [];
  });
  document.getElementById("grids").replaceChildren(make("div", {}, sections));
  document.getElementById("shown").textContent = `${cells.filter(matches).length} of ${cells.length} cells.`;
}

function plotOf([check, title, labels, values, reference], checks) {
  const [, status, where] = checks.find(([name]) => name === check);
  const isCurve = title === "loss" || title === "gradient norm";
  const data = { labels, values: values.map(Number), reference: reference.map(Number), isLog: !isCurve, culprit: status.endsWith("fail") && where };
  const caption = make("span", { className: "quiet" }, ` ● this cell, ╌ ${isCurve ? "the truth" : "the floor"}`);
  return [make("h2", {}, `${check}: ${title}`, caption), (title === "worst parameters" ? rankPlot : linePlot)(data)];
}

function checkRow([check, status, where, reason, figures], before) {
  const style = status in SIGNS ? "" : "bad";
  const said = [where, reason].filter(Boolean).join(": ");
  const was = before ? [make("td", { className: "quiet" }, `${before} →`)] : [];
  return make("tr", {}, make("td", {}, check), was, make("td", { className: style }, status), make("td", {}, said, make("div", { className: "quiet" }, figures)));
}

function showCell(number) {
  chosen = number;
  document.querySelector('[aria-pressed="true"]')?.removeAttribute("aria-pressed");
  document.querySelector(`button[value="${number}"]`)?.setAttribute("aria-pressed", "true");
  detailLines ??= document.getElementById("details-data").textContent.split("\n");
  const { name, rerun, log, checks, before, plots } = JSON.parse(detailLines[number]);
  // The first check that fails is the one that explains the rest, so its plot comes first.
  const firstFailed = checks.find(([, status]) => status.endsWith("fail"))?.[0];
  const lead = plots.find(([check]) => check === firstFailed) ?? plots[0];
  document.getElementById("cell").replaceChildren(
    make("h2", {}, name),
    make("pre", {}, rerun),
    ...(lead ? plotOf(lead, checks) : []),
    make("table", {}, checks.map((check, i) => checkRow(check, before[i]))),
    ...plots.filter((plot) => plot !== lead).flatMap((plot) => plotOf(plot, checks)),
    ...(log ? [make("h2", {}, "The log's tail"), make("pre", {}, log)] : []),
  );
}

for (const axis of ["model", "dtype", "layout", "backend", "input", "variant"]) addFilter(axis, cells.map((cell) => cell[axis]));
addFilter("status", cells.flatMap((cell) => cell.statuses));
const changes = cells.flatMap((cell) => cell.changes);
addFilter("change", changes.length ? ["any", ...changes] : []);
addFilter("cause", cells.map((cell) => cell.cause).filter(Boolean).sort((one, other) => one - other));
filters.addEventListener("change", showGrids);
document.getElementById("overview").addEventListener("click", (event) => {
  const { cell, cause } = event.target.dataset;
  if (cell === undefined) return;
  event.preventDefault();
  if (cause) {
    filters.reset();
    filters.elements.cause.value = cause;
    showGrids();
  }
  showCell(Number(cell));
  document.getElementById("cell").scrollIntoView({ block: "nearest" });
});
document.getElementById("grids").addEventListener("click", (event) => {
  if (!event.target.matches("button")) return;
  showCell(Number(event.target.value));
  document.getElementById("cell").scrollIntoView({ block: "nearest" });
});
showGrids();
const first = document.querySelector("a[data-cell]");
if (first) showCell(Number(first.dataset.cell));
