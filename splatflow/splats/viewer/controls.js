// One set of controls for every viewer, at any scale. Points are arrays, with y up.
const plus = (a, b, times = 1) => a.map((value, axis) => value + times * b[axis]);
const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const DEGREE = Math.PI / 180;

// `view.slope` spans the shorter side of the window, so that the scene fits any shape.
const unitsPerPixel = () => 2 * view.slope / (Math.max(Math.min(innerWidth, innerHeight), Math.max(innerWidth, innerHeight) / 3) || 1);
const degreesAcross = (pixels) => 2 * Math.atan(unitsPerPixel() * pixels / 2) / DEGREE;

// A pose is an eye, the yaw and pitch at which it stands from its target, and their distance.
const poseOf = (eye, target) => {
  const [x, y, z] = plus(eye, target, -1);
  return { eye, yaw: Math.atan2(x, z), pitch: Math.atan2(y, Math.hypot(x, z)), distance: Math.hypot(x, y, z) };
};
const axesOf = ({ yaw, pitch }) => {
  const [sy, cy, sp, cp] = [Math.sin(yaw), Math.cos(yaw), Math.sin(pitch), Math.cos(pitch)];
  return { right: [cy, 0, -sy], up: [-sy * sp, cp, -cy * sp], back: [sy * cp, sp, cy * cp] };
};
const targetOf = (pose) => plus(pose.eye, axesOf(pose).back, -pose.distance);

const hint = (mouse, touch) => {
  byId("hint").textContent = matchMedia("(pointer: coarse)").matches ? touch : mouse;
  byId("help").hidden = false;
};
const hintAtSteering = () => hint(
  "Drag to turn, right-drag to pan, scroll to zoom.", "Drag to turn; two fingers pan and zoom.");

// A camera has `set(pose)`, and `pick({ x, y, eye, ray })` for the point under a pixel, if any.
// One that its viewer also moves has `get()`, `isOurs()` and `tap(point)`, and the viewer's keys.
// `range` has the first pose as `home`, the box that the target keeps to, and the `nearest` distance.
const steer = (camera, range) => {
  const surface = byId("view"), pointers = new Map();
  let pose = range.home, queue = Promise.resolve(), lastWheel = -Infinity, travel = 0;
  const act = (change) => {
    queue = queue.then(async () => {
      pose = camera.get?.() ?? pose;
      await change();
      camera.set(pose);
    }).catch(console.error);
  };
  const farthest = () => 3 * Math.max(range.home.distance, Math.hypot(...plus(range.high, range.low, -1)));
  const rayThrough = (x, y) => {
    const { right, up, back } = axesOf(pose), unit = unitsPerPixel();
    return plus(plus(back.map((value) => -value), right, unit * (x - innerWidth / 2)), up, unit * (innerHeight / 2 - y));
  };
  // Moves are in proportion to the depth of what is under the pointer, so they never pass it.
  let picked;
  const focus = async (x, y) => {
    picked = await camera.pick({ x, y, eye: pose.eye, ray: rayThrough(x, y) });
    const distance = picked ? dot(plus(pose.eye, picked, -1), axesOf(pose).back) : 0;
    if (distance > 0 && distance < farthest()) pose = { ...pose, distance }; else picked = null;
  };
  const move = (step, distance = pose.distance, isFree = false) => {
    const before = targetOf(pose), next = { ...pose, eye: plus(pose.eye, step), distance };
    const excess = targetOf(next).map((value, axis) => value - clamp(
      value, Math.min(range.low[axis], before[axis]), Math.max(range.high[axis], before[axis])));
    pose = isFree ? next : { ...next, eye: plus(next.eye, excess, -1) };
  };
  const zoom = (factor, x, y) => {
    const distance = clamp(pose.distance * factor, Math.min(range.nearest, pose.distance), Math.max(farthest(), pose.distance));
    move(plus([0, 0, 0], rayThrough(x, y), pose.distance - distance), distance, picked && factor < 1);
  };
  const pan = (dx, dy, isLevel = view.ground) => {
    const { right, up } = axesOf(pose), unit = unitsPerPixel() * pose.distance;
    const ahead = plus([0, 0, 0], axesOf({ ...pose, pitch: Math.PI / 2 }).up, 1 / Math.max(Math.sin(pose.pitch), 0.3));
    move(plus(plus([0, 0, 0], right, -dx * unit), isLevel ? ahead : up, dy * unit));
  };
  const turn = (dx, dy) => {
    const isInside = view.mode === "fly" && !camera.get, target = targetOf(pose);
    const speed = isInside ? unitsPerPixel() : Math.PI / Math.min(innerWidth, innerHeight) / 1.5;
    const lowest = Math.min(pose.pitch, (view.ground && !isInside ? 5 : -89) * DEGREE);
    pose = { ...pose, yaw: pose.yaw - dx * speed, pitch: clamp(pose.pitch + dy * speed, lowest, Math.PI / 2) };
    if (!isInside) pose.eye = plus(target, axesOf(pose).back, pose.distance);
  };

  const grip = () => {
    const [a, b = a] = pointers.values();
    return { x: (a.x + b.x) / 2, y: (a.y + b.y) / 2, spread: Math.hypot(a.x - b.x, a.y - b.y) };
  };
  const pans = (event) => pointers.size > 1 || event.buttons > 1 || event.shiftKey || event.ctrlKey;
  const take = (type, handle) => surface.addEventListener(type, (event) => {
    if (event.target.tagName !== "CANVAS" || camera.isOurs?.() === false) return;
    event.stopPropagation();
    event.preventDefault();
    handle(event);
  }, { capture: true, passive: false });
  take("contextmenu", () => {});
  take("pointerdown", (event) => {
    window.focus(); // In a frame, the keys would stay with the outer page.
    surface.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, event);
    const { x, y } = grip();
    travel = pans(event) ? Infinity : 0;
    if (pans(event)) act(() => focus(x, y));
  });
  surface.addEventListener("pointermove", (event) => {
    if (!pointers.has(event.pointerId)) return;
    const before = grip();
    pointers.set(event.pointerId, event);
    const { x, y, spread } = grip(), dx = x - before.x, dy = y - before.y, isPan = pans(event);
    travel += Math.hypot(dx, dy);
    act(() => {
      (isPan ? pan : turn)(dx, dy);
      if (spread && before.spread) zoom(before.spread / spread, x, y);
    });
  });
  surface.addEventListener("lostpointercapture", ({ pointerId }) => {
    const { x, y } = pointers.get(pointerId) ?? {};
    if (pointers.delete(pointerId) && travel < 4) camera.tap?.(x, y);
  });
  take("wheel", ({ x, y, deltaY, deltaMode, ctrlKey, timeStamp }) => {
    // A pinch on a trackpad comes as a wheel with Ctrl, in smaller steps.
    const steps = clamp(deltaY * (deltaMode ? 33 : 1) * (ctrlKey ? 5 : 1), -500, 500);
    const picks = steps < 0 && timeStamp - lastWheel > 250;
    if (picks) lastWheel = timeStamp;
    act(async () => {
      if (picks) await focus(x, y);
      zoom(Math.exp(steps / 500), x, y);
    });
  });

  const reset = () => act(() => { pose = range.home; });
  byId("reset").onclick = reset;
  if (!camera.get) {
    addEventListener("keydown", ({ key, ctrlKey, metaKey, altKey }) => {
      if (ctrlKey || metaKey || altKey) return;
      const [x, y] = [innerWidth / 2, innerHeight / 2];
      const way = { ArrowLeft: [30, 0], ArrowRight: [-30, 0], ArrowUp: [0, 30], ArrowDown: [0, -30] }[key];
      const factor = { "+": 0.8, "=": 0.8, "-": 1.25 }[key];
      if (way) act(() => pan(...way, view.ground || view.mode === "fly"));
      if (factor) act(async () => { await focus(x, y); zoom(factor, x, y); });
      if (key.toLowerCase() === "r") reset();
    });
    addEventListener("resize", () => act(() => {}));
    camera.set(pose);
    hintAtSteering();
  }
  return reset;
};
