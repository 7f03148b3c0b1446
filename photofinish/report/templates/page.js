const DRAWN_AT_ONCE = 60;

function draw(chart) {
  if (chart.data) return Plotly.Plots.resize(chart);
  const { data, layout } = JSON.parse(chart.nextElementSibling.textContent);
  Plotly.newPlot(chart, data, layout, { responsive: true, displayModeBar: false });
}

const nearView = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.isIntersecting && draw(entry.target)),
  { rootMargin: "100%" },
);

// A hidden chart has no width to fit. In a long report, most wait until they are scrolled to.
function drawShown(part) {
  const shown = [...part.querySelectorAll(".chart")].filter((chart) => chart.offsetParent);
  shown.slice(0, DRAWN_AT_ONCE).forEach(draw);
  shown.slice(DRAWN_AT_ONCE).forEach((chart) => nearView.observe(chart));
}

// Empty cells come last in either direction.
function sortBy(heading) {
  const ascending = heading.ariaSort !== "ascending";
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = ascending ? "ascending" : "descending";
  const body = heading.closest("table").tBodies[0];
  const rows = [...body.rows].sort((first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[heading.cellIndex]);
    if (!a.textContent || !b.textContent) return !a.textContent - !b.textContent;
    const order = a.dataset.number
      ? a.dataset.number - b.dataset.number
      : a.textContent.localeCompare(b.textContent);
    return ascending ? order : -order;
  });
  body.append(...rows);
}

for (const heading of document.querySelectorAll("th:has(button)")) {
  heading.addEventListener("click", () => sortBy(heading));
}
for (const select of document.querySelectorAll("select")) {
  select.selectedIndex = 0;
  select.addEventListener("change", () => {
    const heats = select.closest("section").querySelectorAll(".heat");
    heats.forEach((heat, index) => (heat.hidden = index !== select.selectedIndex));
    drawShown(select.closest("section"));
  });
}
drawShown(document);
