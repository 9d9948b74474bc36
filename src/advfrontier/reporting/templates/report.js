function fillRanking(panel, data) {
  const stop = panel.querySelector("input").valueAsNumber;
  const rows = data.models.map((model, k) => ({ model, share: data.shares[k][stop], certified: data.certified?.[k][stop] }));
  rows.sort((a, b) => b.share - a.share);
  const body = panel.querySelector("tbody");
  body.replaceChildren();
  for (const { model, share, certified } of rows) {
    const row = body.insertRow();
    const rank = 1 + rows.findIndex((other) => other.share === share);
    for (const text of [rank, model]) {
      row.insertCell().textContent = text;
    }
    row.cells[0].className = "number";
    for (const value of data.certified ? [share, certified] : [share]) {
      const cell = row.insertCell();
      cell.textContent = `${(100 * value).toFixed(1)}%`;
      cell.className = "number";
      cell.style.setProperty("--share", `${100 * value}%`);
    }
  }
  panel.querySelector("output").value = data.labels[stop];
  return data.radii[stop];
}

async function draw(figure) {
  const { name, spec, slider } = JSON.parse(figure.querySelector("script").textContent);
  const actions = { export: true, source: false, compiled: false, editor: false };
  const options = { renderer: "svg", actions, scaleFactor: 3, downloadFileName: name };
  const { view } = await vegaEmbed(figure.querySelector(".chart"), spec, options);
  if (slider) {
    const panel = figure.parentElement.querySelector(".at-radius");
    const follow = () => view.signal("radius", fillRanking(panel, slider)).runAsync();
    panel.addEventListener("input", follow);
    await follow();
  }
}

async function drawAll() {
  for (const figure of document.querySelectorAll("figure")) {
    const fold = figure.closest("details");
    if (fold) {
      fold.addEventListener("toggle", () => draw(figure), { once: true });
    } else {
      await draw(figure);
    }
  }
  document.body.dataset.drawn = "true";
}

drawAll();
