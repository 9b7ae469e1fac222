// Paints layers by experts on a canvas: one element, however many experts there are.
// The same experts can be drawn several times, as planes, which stand side by side where there is room.

import { themeColour } from "./palette.js";

const MARGIN = { left: 24, top: 16, bottom: 4 };
const CELL = { width: 44, leastWidth: 3, height: 16, leastHeight: 5 };
const HEIGHT = 240;

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
/** Label every nth line, so that labels are at least `room` apart. */
const stride = (size, room) => 2 ** Math.max(Math.ceil(Math.log2(room / size)), 0);

export class Grid {
  /** `layers` labels the rows. */
  constructor(canvas, layers, columns, planes) {
    Object.assign(this, { canvas, layers, columns });
    const across = clamp(Math.floor(canvas.clientWidth / (MARGIN.left + columns * CELL.leastWidth)), 1, planes);
    this.width = clamp((canvas.clientWidth / across - MARGIN.left) / columns, 0.1, CELL.width);
    this.height = clamp(Math.floor(Math.min(HEIGHT / layers.length, 2 * this.width)), CELL.leastHeight, CELL.height);
    this.origins = Array.from({ length: planes }, (_, plane) => ({
      left: MARGIN.left + (plane % across) * (MARGIN.left + columns * this.width),
      top: MARGIN.top + Math.floor(plane / across) * (MARGIN.top + layers.length * this.height + MARGIN.bottom),
    }));
  }

  /** The expert under the pointer, or null. */
  at({ offsetX, offsetY }) {
    for (const { left, top } of this.origins) {
      const [column, row] = [(offsetX - left) / this.width, (offsetY - top) / this.height].map(Math.floor);
      if (column >= 0 && column < this.columns && row >= 0 && row < this.layers.length)
        return row * this.columns + column;
    }
    return null;
  }

  /** The expert that is so many rows and columns away, or as near as the edges allow. */
  moved(expert, down, across) {
    const row = clamp(Math.floor(expert / this.columns) + down, 0, this.layers.length - 1);
    return row * this.columns + clamp((expert % this.columns) + across, 0, this.columns - 1);
  }

  /** Where an expert is in each plane, in CSS pixels: x, y, width and height. */
  places(expert) {
    return this.origins.map((origin) => this.#box(expert, origin).map((pixels) => pixels / devicePixelRatio));
  }

  /** `look(expert, plane)` gives `{stripes: [[theme colour, opacity]], crossed}`. */
  paint(look) {
    const { canvas } = this;
    const height = this.origins.at(-1).top + this.layers.length * this.height + MARGIN.bottom;
    canvas.style.height = `${height}px`;
    canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
    const context = canvas.getContext("2d");
    this.origins.forEach((origin, plane) => {
      this.#fill(context, origin, (expert) => look(expert, plane));
      this.#label(context, origin);
    });
  }

  #fill(context, origin, look) {
    const colours = {};
    const crosses = new Path2D();
    for (let expert = 0; expert < this.layers.length * this.columns; expert++) {
      const [x, y, w, h] = this.#box(expert, origin);
      const { stripes, crossed } = look(expert);
      const edge = (index) => Math.round((index * h) / stripes.length);
      stripes.forEach(([colour, opacity], index) => {
        context.fillStyle = colours[colour] ??= themeColour(colour);
        context.globalAlpha = opacity;
        context.fillRect(x, y + edge(index), w, edge(index + 1) - edge(index));
      });
      const arm = Math.min(w, h) / 4;
      for (const slope of crossed && arm >= 2 * devicePixelRatio ? [arm, -arm] : []) {
        crosses.moveTo(x + w / 2 - arm, y + h / 2 - slope);
        crosses.lineTo(x + w / 2 + arm, y + h / 2 + slope);
      }
    }
    Object.assign(context, { globalAlpha: 1, strokeStyle: themeColour("panel"), lineWidth: 1.25 * devicePixelRatio });
    context.stroke(crosses);
  }

  #box(expert, { left, top }) {
    const [x, w] = span(left, expert % this.columns, this.width);
    const [y, h] = span(top, Math.floor(expert / this.columns), this.height);
    return [x, y, w, h];
  }

  #label(context, { left, top }) {
    context.save();
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = `10px ${getComputedStyle(this.canvas).fontFamily}`;
    context.fillStyle = themeColour("faint");
    for (let column = 0; column < this.columns; column += stride(this.width, 40)) {
      context.fillText(column, left + column * this.width, top - 5);
    }
    Object.assign(context, { textAlign: "right", textBaseline: "middle" });
    for (let row = 0; row < this.layers.length; row += stride(this.height, 16)) {
      context.fillText(this.layers[row], left - 5, top + (row + 0.5) * this.height);
    }
    context.restore();
  }
}

// In whole device pixels, so that edges are sharp. Cells too small for a gap have none.
function span(origin, index, size) {
  const start = Math.round((origin + index * size) * devicePixelRatio);
  const end = Math.round((origin + (index + 1) * size) * devicePixelRatio);
  return [start, Math.max(end - start - (size >= 4 ? Math.floor(devicePixelRatio) : 0), 1)];
}
