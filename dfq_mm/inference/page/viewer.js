// Draws a view in three planes. Axes are canonical: towards the head, the back and the left.

// For each plane: the axes of its rows and columns, and the sides at its left and top.
const PLANES = [
  { name: "Axial", rows: 1, columns: 2, left: "R", top: "A" },
  { name: "Coronal", rows: 0, columns: 2, left: "R", top: "H" },
  { name: "Sagittal", rows: 0, columns: 1, left: "A", top: "H" },
];
const UNCERTAIN = [255, 43, 214];

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function newCanvas(width, height) {
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  return canvas.getContext("2d", { willReadFrequently: true });
}

async function inflated(text) {
  if (!text) return null;
  const letters = atob(text), bytes = new Uint8Array(letters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = letters.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

// A voxel's index is the sum of its coordinates times `strides`.
async function decoded(view) {
  const image = Object.assign(new Image(), { src: view.image });
  const [mask, uncertainty] = await Promise.all([
    inflated(view.mask), inflated(view.uncertainty), image.decode(),
  ]);
  const mosaic = newCanvas(image.width, image.height), [depth, height, width] = view.shape;
  mosaic.drawImage(image, 0, 0);
  const pixels = new Uint8Array(4 * view.channels * depth * height * width);
  for (let slice = 0; slice < view.channels * depth; slice++) {
    const left = (slice % view.columns) * width, top = Math.floor(slice / view.columns) * height;
    pixels.set(mosaic.getImageData(left, top, width, height).data, 4 * slice * height * width);
  }
  const axis = view.axis ?? 0, present = new Uint8Array(256);
  for (let index = 0; mask && index < mask.length; index++) present[mask[index]] = 1;
  const canonical = ([first, ...others]) => [...others.slice(0, axis), first, ...others.slice(axis)];
  return {
    pixels, mask, present, uncertainty, axis,
    isVolume: view.axis !== null && view.scan_shape[0] > 1,
    voxels: depth * height * width,
    shape: canonical(view.shape),
    scanShape: canonical(view.scan_shape),
    extent: canonical(view.extent),
    strides: canonical([height * width, width, 1]),
  };
}

class Viewer {
  volume = null;
  outlines = true;
  uncertainty = false;
  channel = 0;

  // Each structure has a `colour`, and `members`, which are its classes in the mask.
  constructor(element, structures) {
    this.element = element;
    this.structures = structures;
    this.panels = [...element.children].map((figure, axis) => {
      const [canvas, caption, slider] = figure.children;
      return { figure, canvas, caption, slider, axis, wheel: 0 };
    });
    this.panels.forEach(panel => this.listen(panel));
    new ResizeObserver(() => this.draw()).observe(element);
  }

  show(volume) {
    this.volume = volume;
    for (const panel of this.panels) panel.figure.hidden = !volume;
    if (!volume) return;
    this.cursor = volume.shape.map(side => side >> 1);
    this.main = volume.axis;
    this.fit();
    this.goTo(this.structures.flatMap(structure => structure.members));
  }

  // To a voxel in the middle of the slice that has most of these classes.
  goTo(members) {
    const { mask, shape, strides } = this.volume, free = [0, 1, 2].filter(a => a !== this.main);
    const wanted = new Uint8Array(256), place = (index, a) => Math.floor(index / strides[a]) % shape[a];
    for (const member of members) wanted[member] = 1;
    let found = [];
    for (let index = 0; mask && index < mask.length; index++) if (wanted[mask[index]]) found.push(index);
    for (const axis of found.length ? [this.main, free[0]] : []) {
      const counts = new Uint32Array(shape[axis]);
      for (const index of found) counts[place(index, axis)]++;
      const fullest = counts.indexOf(Math.max(...counts));
      found = found.filter(index => place(index, axis) === fullest);
    }
    if (found.length) this.cursor = shape.map((_, axis) => place(found[found.length >> 1], axis));
    this.draw();
  }

  fit() {
    for (const panel of this.panels) Object.assign(panel, { zoom: 1, x: 0, y: 0 });
  }

  scroll(steps, axis = this.main) {
    this.cursor[axis] = clamp(this.cursor[axis] + steps, 0, this.volume.shape[axis] - 1);
    this.draw();
  }

  // The point at `x` and `y` from the panel's centre stays where it is.
  zoom(factor, panel = this.panels[this.main], x = 0, y = 0) {
    const zoom = clamp(panel.zoom * factor, 1, 64), change = zoom / panel.zoom;
    panel.x = zoom === 1 ? 0 : x + (panel.x - x) * change;
    panel.y = zoom === 1 ? 0 : y + (panel.y - y) * change;
    panel.zoom = zoom;
    this.draw();
  }

  listen(panel) {
    const { canvas, slider, axis } = panel;
    slider.oninput = () => this.scroll(slider.valueAsNumber - this.cursor[axis], axis);
    canvas.addEventListener("wheel", event => {
      event.preventDefault();
      const pixels = event.deltaY * (event.deltaMode ? 40 : 1);
      if (event.ctrlKey || event.metaKey || !this.volume.isVolume) {
        const x = event.offsetX - canvas.clientWidth / 2, y = event.offsetY - canvas.clientHeight / 2;
        this.zoom(Math.exp(-clamp(pixels, -25, 25) / 100), panel, x, y);
      } else if (Math.abs(panel.wheel += pixels) >= 30) {  // A touchpad sends many small steps.
        this.scroll(-Math.sign(panel.wheel), axis);
        panel.wheel = 0;
      }
    }, { passive: false });
    canvas.onpointerdown = down => {
      const { x, y } = panel;
      let dragged = false;
      canvas.setPointerCapture(down.pointerId);
      canvas.onpointermove = move => {
        const right = move.clientX - down.clientX, lower = move.clientY - down.clientY;
        dragged ||= Math.hypot(right, lower) > 4;
        if (dragged) this.paint(Object.assign(panel, { x: x + right, y: y + lower }));
      };
      canvas.onpointerup = () => dragged || this.point(panel, down.offsetX, down.offsetY);
      canvas.onlostpointercapture = () => (canvas.onpointermove = canvas.onpointerup = null);
    };
  }

  point(panel, x, y) {
    const { rows, columns } = PLANES[panel.axis], { shape } = this.volume;
    const voxel = this.placement(panel).inverse().transformPoint({ x, y });
    this.cursor[rows] = clamp(Math.floor(voxel.y), 0, shape[rows] - 1);
    this.cursor[columns] = clamp(Math.floor(voxel.x), 0, shape[columns] - 1);
    this.draw();
  }

  // From a slice's columns and rows to the panel, in the patient's proportions with the head up.
  placement({ canvas, axis, zoom, x, y }) {
    const { rows, columns } = PLANES[axis], { shape, extent } = this.volume;
    const { clientWidth: width, clientHeight: height } = canvas;
    const scale = zoom * Math.min(width / extent[columns], height / extent[rows]);
    const voxel = along => scale * extent[along] / shape[along];
    return new DOMMatrix()
      .translate(width / 2 + x, height / 2 + y)
      .scale(voxel(columns), voxel(rows) * (rows === 0 ? -1 : 1))
      .translate(-shape[columns] / 2, -shape[rows] / 2);
  }

  draw() {
    if (!this.volume) return;
    const { isVolume, shape, scanShape } = this.volume;
    this.element.classList.toggle("single", !isVolume);
    for (const { figure, caption, slider, axis, zoom } of this.panels) {
      figure.classList.toggle("main", axis === this.main);
      figure.hidden = !isVolume && axis !== this.main;
      Object.assign(slider, { hidden: !isVolume, max: shape[axis] - 1, value: this.cursor[axis] });
      const inScan = Math.floor((this.cursor[axis] + 0.5) * scanShape[axis] / shape[axis]) + 1;
      const words = [isVolume && `${PLANES[axis].name} ${inScan}/${scanShape[axis]}`];
      caption.textContent = [...words, zoom > 1 && `×${zoom.toFixed(1)}`].filter(Boolean).join(" ");
    }
    for (const panel of this.panels.filter(panel => !panel.figure.hidden)) {
      panel.slice = this.slice(panel.axis);
      this.paint(panel);
    }
  }

  // The picture of the cursor's slice, and a path along the edges of each structure's voxels.
  slice(axis) {
    const { pixels, mask, uncertainty, shape, strides, voxels } = this.volume;
    const { rows, columns } = PLANES[axis], height = shape[rows], width = shape[columns];
    const image = new ImageData(width, height), classes = new Uint8Array(width * height);
    for (let row = 0, at = 0; row < height; row++) {
      for (let column = 0; column < width; column++, at++) {
        const voxel = this.cursor[axis] * strides[axis] + row * strides[rows] + column * strides[columns];
        const tint = this.uncertainty && uncertainty ? 0.75 * uncertainty[voxel] / 255 : 0;
        for (let colour = 0; colour < 3; colour++) {
          const value = pixels[4 * (this.channel * voxels + voxel) + colour];
          image.data[4 * at + colour] = value + tint * (UNCERTAIN[colour] - value);
        }
        image.data[4 * at + 3] = 255;
        if (mask) classes[at] = mask[voxel];
      }
    }
    const picture = newCanvas(width, height), paths = this.structures.map(() => new Path2D());
    picture.putImageData(image, 0, 0);
    const classAt = (x, y) => (x < 0 || y < 0 || x >= width || y >= height ? 0 : classes[y * width + x]);
    const edge = (one, other, x, y, right, down) => this.structures.forEach(({ members }, number) => {
      if (members.includes(one) === members.includes(other)) return;
      paths[number].moveTo(x, y);
      paths[number].lineTo(x + right, y + down);
    });
    for (let y = 0; this.outlines && y <= height; y++) {
      for (let x = 0; x <= width; x++) {
        const here = classAt(x, y), left = classAt(x - 1, y), above = classAt(x, y - 1);
        if (here !== left) edge(here, left, x, y, 0, 1);
        if (here !== above) edge(here, above, x, y, 1, 0);
      }
    }
    return { picture: picture.canvas, paths };
  }

  paint(panel) {
    const { canvas, axis, slice } = panel, { clientWidth: width, clientHeight: height } = canvas;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = canvas.getContext("2d"), placement = this.placement(panel);
    const stroke = (path, strokeStyle, lineWidth) => {
      const placed = new Path2D();
      placed.addPath(path, placement);
      Object.assign(pen, { strokeStyle, lineWidth, lineCap: "square" }).stroke(placed);
    };
    pen.setTransform(new DOMMatrix().scale(devicePixelRatio).multiply(placement));
    pen.drawImage(slice.picture, 0, 0);
    pen.setTransform(new DOMMatrix().scale(devicePixelRatio));
    slice.paths.forEach((path, number) => stroke(path, this.structures[number].colour, 1.5));
    if (!this.volume.isVolume) return;
    const { rows, columns, left, top } = PLANES[axis], { shape } = this.volume;
    const x = this.cursor[columns] + 0.5, y = this.cursor[rows] + 0.5;
    const cross = new Path2D(`M0 ${y}H${shape[columns]}M${x} 0V${shape[rows]}`);
    if (axis !== this.main) stroke(cross, "#ffffff66", 1);
    Object.assign(pen, { fillStyle: "#fff", font: "12px sans-serif", shadowColor: "#000", shadowBlur: 3 });
    pen.fillText(left, 5, height / 2);
    pen.fillText(top, width / 2 - 4, 15);
  }
}
