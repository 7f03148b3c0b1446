const DRAWN_AT_ONCE = 6;
// These are the widths in pixels that the style sheet gives a chart on paper.
const PAPER_WIDTH = { alone: 680, amongOthers: 340 };

// Without a width, a chart fits its place and follows the window.
function draw(chart, width) {
  const { data, layout } = JSON.parse(chart.nextElementSibling.textContent);
  const size = width ? { width } : {};
  Plotly.newPlot(chart, data, { ...layout, ...size }, { responsive: !width, displayModeBar: false });
}

function fit(chart) {
  if (chart.data) Plotly.Plots.resize(chart);
  else draw(chart);
}

const nearView = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.isIntersecting && fit(entry.target)),
  { rootMargin: "100%" },
);

// A hidden chart has no width to fit.
function shownCharts(part) {
  return [...part.querySelectorAll(".chart")].filter((chart) => !chart.closest("[hidden]"));
}

// In a long report, most charts wait until they are scrolled to.
function drawShown(part) {
  const shown = shownCharts(part);
  shown.slice(0, DRAWN_AT_ONCE).forEach(fit);
  for (const chart of shown.slice(DRAWN_AT_ONCE)) {
    nearView.unobserve(chart);
    nearView.observe(chart);
  }
}

// Shows the charts and the lines of the chosen group. The empty choice shows every line.
function applyChoice(select) {
  const section = select.closest("section");
  for (const charts of section.querySelectorAll("[data-charts]")) {
    charts.hidden = charts.dataset.charts !== select.value;
  }
  for (const line of section.querySelectorAll("[data-group]")) {
    line.classList.toggle("filtered", select.value !== "" && line.dataset.group !== select.value);
  }
  for (const table of section.querySelectorAll(".table")) {
    table.classList.toggle("filtered", !table.querySelector("tbody tr:not(.filtered)"));
  }
}

const firstOrders = new Map();

// Clicks sort upwards, then downwards, and then bring the report's own order back.
function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  if (!firstOrders.has(body)) firstOrders.set(body, [...body.rows]);
  const direction = { null: "ascending", ascending: "descending" }[heading.ariaSort] ?? null;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = direction;
  const rows = [...firstOrders.get(body)];
  const sign = direction === "ascending" ? 1 : -1;
  const cell = (row) => row.cells[heading.cellIndex];
  if (direction) rows.sort((first, second) => compare(cell(first), cell(second), sign));
  body.append(...rows);
}

// In either direction, numbers come first, then words, and empty cells last.
function compare(a, b, sign) {
  const kind = (cell) => (cell.dataset.number ? 0 : cell.textContent ? 1 : 2);
  if (kind(a) !== kind(b)) return kind(a) - kind(b);
  if (a.dataset.number) return sign * (a.dataset.number - b.dataset.number);
  return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
}

for (const heading of document.querySelectorAll("th:has(button)")) {
  heading.addEventListener("click", () => sortBy(heading));
}
for (const select of document.querySelectorAll("select")) {
  applyChoice(select);
  select.addEventListener("change", () => {
    applyChoice(select);
    drawShown(select.closest("section"));
  });
}

const contents = document.querySelector("header details");
addEventListener("click", (event) => {
  if (!event.target.closest("header summary")) contents.open = false;
});

let unfolded = [];
addEventListener("beforeprint", () => {
  unfolded = [...document.querySelectorAll(".doubts:not([open])")];
  for (const doubts of unfolded) doubts.open = true;
  for (const chart of shownCharts(document)) {
    draw(chart, chart.matches("figure:only-child *") ? PAPER_WIDTH.alone : PAPER_WIDTH.amongOthers);
  }
});
addEventListener("afterprint", () => {
  for (const doubts of unfolded) doubts.open = false;
  for (const chart of shownCharts(document)) Plotly.purge(chart);
  drawShown(document);
});

drawShown(document);
