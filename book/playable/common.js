// What the figures share. `companion.playable` puts this and one figure's script into the page.
// The controls are the browser's own, so they work by keyboard and with a screen reader.

function element(parent, tag, attributes = {}, text = "") {
  const isDrawn = tag === "svg" || parent instanceof SVGElement;
  const made = isDrawn
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return parent.appendChild(made);
}

// A control is {label, value, least, most} for a slider, or {label, choices} for a menu.
function addControl(parent, name, { label, value, least, most, choices }) {
  const row = element(parent, "label");
  element(row, "span", {}, label);
  if (choices) {
    const menu = element(row, "select", { name });
    for (const [text, each] of Object.entries(choices)) element(menu, "option", { value: each }, text);
    return menu;
  }
  const slider = element(row, "input", { name, type: "range", min: least, max: most, value });
  element(row, "b", { "aria-hidden": true });
  return slider;
}

// `draw(svg, settings, set)` paints the picture, and returns the numbers to print by their labels.
function play(root, { width, height, description, controls, draw }) {
  const svg = element(root, "svg", {
    viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": description,
  });
  const panel = element(root, "div", { class: "controls" });
  const readout = element(root, "dl", { "aria-live": "polite" });
  const inputs = Object.entries(controls).map(([name, each]) => addControl(panel, name, each));

  function set(changes = {}) {
    const settings = {};
    for (const input of inputs) {
      input.value = changes[input.name] ?? input.value;
      settings[input.name] = Number(input.value);
      if (input.nextSibling) input.nextSibling.textContent = input.value;
    }
    svg.replaceChildren();
    readout.replaceChildren();
    for (const [label, value] of Object.entries(draw(svg, settings, set))) {
      const pair = element(readout, "div");
      element(pair, "dt", {}, label);
      element(pair, "dd", {}, value);
    }
  }
  panel.addEventListener("input", () => set());
  panel.addEventListener("keydown", (event) => event.stopPropagation()); // Jupyter has shortcuts
  set();
}
