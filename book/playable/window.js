// A query tile and its window, on a canvas whose last tiles are partial in time and in width.
const CANVAS = [11, 20, 26];
const TILE = [2, 4, 4];
const TILES = CANVAS.map((size, axis) => Math.ceil(size / TILE[axis]));
const SCALE = 5; // pixels for each token

// The first tile that is seen on one axis, and the end. At a border the window keeps its size.
function span(tile, window, tiles) {
  const size = Math.min(window, tiles);
  const first = Math.min(Math.max(tile - Math.floor(size / 2), 0), tiles - size);
  return [first, first + size];
}

const tokens = ([first, end], axis) => [first * TILE[axis], Math.min(end * TILE[axis], CANVAS[axis])];
const range = ([first, end]) => (end - first > 1 ? `${first} to ${end - 1}` : `${first}`);

function draw(svg, settings, set) {
  const own = [settings.t, settings.h, settings.w];
  const sizes = [settings.deep, settings.high, settings.wide];
  const spans = own.map((tile, axis) => span(tile, sizes[axis], TILES[axis]));

  for (let t = 0; t < TILES[0]; t++) {
    const [left, top] = [(t % 3) * 144, Math.floor(t / 3) * 126 + 20];
    const frames = tokens([t, t + 1], 0);
    const title = `frame${frames[1] - frames[0] > 1 ? "s" : ""} ${range(frames)}`;
    element(svg, "text", { x: left, y: top - 5 }, title);
    for (let h = 0; h < TILES[1]; h++) {
      for (let w = 0; w < TILES[2]; w++) {
        const [[y0, y1], [x0, x1]] = [tokens([h, h + 1], 1), tokens([w, w + 1], 2)];
        const isOwn = [t, h, w].every((i, axis) => i === own[axis]);
        const isSeen = [t, h, w].every((i, axis) => spans[axis][0] <= i && i < spans[axis][1]);
        element(svg, "rect", {
          x: left + SCALE * x0, y: top + SCALE * y0, cursor: "pointer",
          width: SCALE * (x1 - x0) - 1.5, height: SCALE * (y1 - y0) - 1.5,
          class: isOwn ? "current" : isSeen ? "counts" : "idle",
        }).addEventListener("click", () => set({ t, h, w }));
      }
    }
  }

  const seen = spans.map(tokens);
  const keys = seen.reduce((count, [first, end]) => count * (end - first), 1);
  return {
    "frames seen": range(seen[0]),
    "rows seen": range(seen[1]),
    "columns seen": range(seen[2]),
    [`keys seen, of ${CANVAS[0] * CANVAS[1] * CANVAS[2]}`]: keys,
  };
}

const slider = (label, value, least, axis) => ({ label, value, least, most: least + TILES[axis] - 1 });
play(root, {
  width: 420, height: 250, draw,
  description: "Six grids of tiles, one for each slab of frames, with a query tile and its window.",
  controls: {
    t: slider("Query tile, t", 1, 0, 0), deep: slider("Window, t", 3, 1, 0),
    h: slider("Query tile, h", 2, 0, 1), high: slider("Window, h", 3, 1, 1),
    w: slider("Query tile, w", 3, 0, 2), wide: slider("Window, w", 3, 1, 2),
  },
});
