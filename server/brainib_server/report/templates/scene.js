// The 3D view: an orthographic projection of MNI space on a canvas. Drag it, or use the arrow keys.
for (const holder of document.querySelectorAll(".scene")) {
  const { cortex, places, names, colours, graphs } = JSON.parse(holder.querySelector("script").textContent);
  const [canvas, choice, pointed] = ["canvas", "select", "output"].map((tag) => holder.querySelector(tag));
  const pen = canvas.getContext("2d");
  const scale = canvas.height / 190;
  let [turn, tilt, shown] = [-2.2, 0.35, []];

  const project = ([x, y, z]) => {
    const across = x * Math.cos(turn) + (y + 18) * Math.sin(turn);
    const away = (y + 18) * Math.cos(turn) - x * Math.sin(turn);
    const up = (z - 10) * Math.cos(tilt) + away * Math.sin(tilt);
    const depth = away * Math.cos(tilt) - (z - 10) * Math.sin(tilt);
    return { x: canvas.width / 2 + scale * across, y: canvas.height / 2 - scale * up, depth };
  };

  const draw = () => {
    pen.clearRect(0, 0, canvas.width, canvas.height);
    pen.fillStyle = "#6b7683";
    for (const { x, y, depth } of cortex.map(project)) {
      pen.globalAlpha = 0.3 - depth / 400;
      pen.fillRect(x - 1.5, y - 1.5, 3, 3);
    }
    pen.globalAlpha = 0.8;
    pen.font = "26px sans-serif";
    pen.textAlign = "center";
    for (const [side, place] of [["left", [-82, -18, 10]], ["right", [82, -18, 10]], ["front", [0, 80, 10]]]) {
      const { x, y } = project(place);
      pen.fillText(side, x, y);
    }
    const points = places.map(project);
    for (const [[a, b], width, colour] of graphs[choice.value]) {
      Object.assign(pen, { lineWidth: 3 * width, strokeStyle: colour });
      pen.stroke(new Path2D(`M${points[a].x} ${points[a].y}L${points[b].x} ${points[b].y}`));
    }
    const linked = new Set(graphs[choice.value].flatMap(([ends]) => ends));
    shown = [...linked].map((region) => ({ region, ...points[region] })).sort((a, b) => b.depth - a.depth);
    pen.globalAlpha = 1;
    for (const { region, x, y } of shown) {
      pen.fillStyle = colours[region];
      pen.beginPath();
      pen.arc(x, y, 11, 0, 2 * Math.PI);
      pen.fill();
    }
  };

  const rotate = (right, down) => {
    turn -= right;
    tilt = Math.max(-Math.PI / 2, Math.min(Math.PI / 2, tilt + down));
    draw();
  };
  canvas.addEventListener("pointermove", (event) => {
    if (event.buttons) rotate(event.movementX / 150, event.movementY / 150);
    const [x, y] = [event.offsetX, event.offsetY].map((at) => (at * canvas.width) / canvas.clientWidth);
    const near = shown.findLast((point) => Math.hypot(point.x - x, point.y - y) < 20);
    pointed.textContent = near ? names[near.region] : "";
  });
  canvas.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: [-0.1, 0], ArrowRight: [0.1, 0], ArrowUp: [0, -0.1], ArrowDown: [0, 0.1] }[event.key];
    if (!step) return;
    event.preventDefault();
    rotate(...step);
  });
  choice.addEventListener("change", draw);
  draw();
}
