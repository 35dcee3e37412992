// The page is complete without this script. It filters the samples, reads values off the charts, and reloads a live page.
// It never writes markup, so text from the model cannot become HTML through it.
"use strict";

const RELOAD_MILLISECONDS = 10_000;

// Return whether a group passes the filters: its CSS class `kind`, and the lower-case text `query`.
function groupMatches(group, kind, query) {
  if (kind && !group.classList.contains(kind)) return false;
  if (!query) return true;
  const messages = [...group.querySelectorAll(".content")];
  return messages.some((message) => message.textContent.toLowerCase().includes(query));
}

// Show only the selected step, and in it only the groups that pass the filters.
function filterSamples(controls) {
  const { step, kind, words } = controls.elements;
  const query = words.value.toLowerCase();
  let hasMatch = false;
  for (const section of document.querySelectorAll(".step")) {
    section.hidden = section.dataset.step !== step.value;
    if (section.hidden) continue;
    for (const group of section.querySelectorAll(".group")) {
      group.hidden = !groupMatches(group, kind.value, query);
      if (!group.hidden) hasMatch = true;
    }
  }
  document.getElementById("no-match").hidden = hasMatch;
}

function setUpFilters(controls) {
  controls.hidden = false; // They are hidden in the HTML, since they do nothing without this script.
  controls.addEventListener("input", () => filterSamples(controls));
  controls.addEventListener("submit", (event) => event.preventDefault());
  filterSamples(controls);
}

// Return the reading of a line that is nearest to the coordinate x.
function nearestReading(readings, x) {
  let nearest = readings[0];
  for (const reading of readings) {
    if (Math.abs(reading.x - x) <= Math.abs(nearest.x - x)) nearest = reading;
  }
  return nearest;
}

// Make a chart's legend show the values under the pointer, and otherwise the latest ones.
function setUpChart(svg) {
  const figure = svg.parentElement;
  const pointer = svg.querySelector(".pointer");
  const lines = [...figure.querySelectorAll("[data-readings]")].map((legendEntry) => ({
    valueLabel: legendEntry.querySelector("b"),
    readings: JSON.parse(legendEntry.dataset.readings).map(([x, step, value]) => ({ x, step, value })),
  }));

  function showValuesAt(x) {
    for (const line of lines) {
      line.valueLabel.textContent = nearestReading(line.readings, x).value;
    }
    const reading = nearestReading(lines[0].readings, x);
    figure.querySelector(".at").textContent = `step ${reading.step}`;
    pointer.setAttribute("transform", `translate(${reading.x})`);
  }

  function showLatestValues() {
    showValuesAt(svg.viewBox.baseVal.width);
  }

  svg.addEventListener("pointermove", (event) => {
    const screenToChart = svg.getScreenCTM().inverse();
    showValuesAt(new DOMPoint(event.clientX, event.clientY).matrixTransform(screenToChart).x);
  });
  svg.addEventListener("pointerleave", showLatestValues);
  showLatestValues();
}

// Reload a page that `report --watch` keeps up to date. That would close what the reader has opened, so it then stops.
function setUpReloading(label) {
  const timer = setTimeout(() => location.reload(), RELOAD_MILLISECONDS);
  document.addEventListener("click", (event) => {
    if (!event.target.closest("details, .controls")) return;
    clearTimeout(timer);
    label.textContent = "Updates are paused while you read. Reload the page to go on.";
  });
}

document.querySelectorAll("#live").forEach(setUpReloading);
document.querySelectorAll(".controls").forEach(setUpFilters);
document.querySelectorAll("figure svg").forEach(setUpChart);
