// The page is complete without this. It only hides samples and reads values off charts, and never writes markup.
"use strict";

const controls = document.querySelector(".controls");

function filterSamples() {
  const { step, kind, words } = controls.elements;
  const wanted = words.value.toLowerCase();
  let matches = 0;
  for (const section of document.querySelectorAll(".step")) {
    section.hidden = section.dataset.step !== step.value;
    if (section.hidden) continue;
    for (const group of section.querySelectorAll(".group")) {
      const isKind = !kind.value || group.classList.contains(kind.value);
      const texts = [...group.querySelectorAll(".content")];
      group.hidden = !(isKind && (!wanted || texts.some((text) => text.textContent.toLowerCase().includes(wanted))));
      matches += !group.hidden;
    }
  }
  document.getElementById("no-match").hidden = matches > 0;
}

if (controls) {
  controls.hidden = false;
  controls.addEventListener("input", filterSamples);
  controls.addEventListener("submit", (event) => event.preventDefault());
  filterSamples();
}

for (const svg of document.querySelectorAll("figure svg")) {
  const figure = svg.parentElement;
  const pointer = svg.querySelector(".pointer");
  const entries = [...figure.querySelectorAll("[data-readings]")];
  const readings = entries.map((entry) => JSON.parse(entry.dataset.readings));

  const show = (x) => {
    const nearest = readings.map((own) => own.reduce((a, b) => (Math.abs(b[0] - x) <= Math.abs(a[0] - x) ? b : a)));
    entries.forEach((entry, index) => (entry.querySelector("b").textContent = nearest[index][2]));
    figure.querySelector(".at").textContent = `step ${nearest[0][1]}`;
    pointer.setAttribute("transform", `translate(${nearest[0][0]})`);
  };
  const showLast = () => show(svg.viewBox.baseVal.width);
  svg.addEventListener("pointermove", (event) => {
    show(new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse()).x);
  });
  svg.addEventListener("pointerleave", showLast);
  showLast();
}
