// The files inside this page, which `fetch` gives by their names. See inlining.py.
const cutShort = () => explained(`${unescaped(location.pathname.split("/").pop())} is cut short or damaged.`, "Write or copy the page again.");
const unpacked = ({ textContent, dataset }) => {
  const text = new TextEncoder().encode(textContent), words = new DataView(new ArrayBuffer(text.length));
  for (let at = 0, to = 0; at < text.length; to += 4) {
    let word = 0;
    for (const end = at + 5; at < end; at++) word = word * 85 + (text[at] === 126 ? 60 : text[at]) - 33;
    words.setUint32(to, word);
  }
  const packed = new Blob([new Uint8Array(words.buffer, 0, dataset.bytes)]);
  return new Response(packed.stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
};
const inside = new Map();
for (const part of document.querySelectorAll("script[data-file]")) {
  const name = `/${part.dataset.file}`;
  inside.set(name, [...inside.get(name) ?? [], part]);
}
const fetchOutside = window.fetch;
window.fetch = async (url, options) => {
  if (!/^\/(?!\/)/.test(url)) return fetchOutside(url, options);
  try {
    return new Response(new Blob(await Promise.all(inside.get(url).map(unpacked))));
  } catch {
    fail(cutShort());
    throw cutShort();
  }
};
