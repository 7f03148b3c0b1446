// A chart is drawn when it is first shown, since a hidden one has no width to fit.
function drawShown() {
  for (const chart of document.querySelectorAll(".chart")) {
    if (!chart.offsetParent) continue;
    if (chart.data) {
      Plotly.Plots.resize(chart);
      continue;
    }
    const { data, layout } = JSON.parse(chart.nextElementSibling.textContent);
    Plotly.newPlot(chart, data, layout, { responsive: true, displayModeBar: false });
  }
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
    drawShown();
  });
}
drawShown();
