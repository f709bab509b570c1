// The server writes every page. This fills in what was not ready, and adds the keys.
"use strict";

const PAUSE_MS = 250;
const PATIENCE_MS = 8000;
const CARD_LINKS = ".card footer a";

let isFilling = false;

async function fillIn(pause) {
  if (isFilling) return;
  isFilling = true;
  const slow = document.getElementById("slow");
  const patience = setTimeout(() => (slow.hidden = !document.querySelector(".skeleton")), PATIENCE_MS);
  await askUntilReady(pause);
  clearTimeout(patience);
  slow.hidden = true;
  isFilling = false;
}

async function askUntilReady(pause) {
  while (document.querySelector("[data-late]")) {
    await new Promise((resume) => setTimeout(resume, pause));
    const asked = location.href;
    let response, html;
    try {
      response = await fetch(asked);
      html = await response.text();
    } catch {
      document.getElementById("offline").hidden = false;
      return;
    }
    if (response.redirected || !response.ok) return location.replace(response.url);
    const page = new DOMParser().parseFromString(html, "text/html");
    // Cards go too, if the search that had begun to find them has failed.
    const failed = page.querySelector("#problem .error") ? ", #cards" : "";
    for (const old of document.querySelectorAll("[data-late]" + failed)) {
      const fresh = page.getElementById(old.id);
      if (fresh && !fresh.isEqualNode(old)) swap(old, fresh);
    }
    const hasMoved = asked !== location.href; // as the slider has, meanwhile
    if (hasMoved) document.getElementById("now")?.setAttribute("data-late", "");
    pause = hasMoved ? 0 : PAUSE_MS;
  }
}

function swap(old, fresh) {
  const focused = [...old.querySelectorAll("a")].indexOf(document.activeElement);
  // Parsed anew in this page, since a player that is moved here from another may never load.
  old.insertAdjacentHTML("afterend", fresh.outerHTML);
  const placed = old.nextElementSibling;
  old.remove();
  placed.querySelectorAll("a")[focused]?.focus({ preventScroll: true });
}

function moveAmongCards(key) {
  const links = [...document.querySelectorAll(CARD_LINKS)];
  if (!links.length) return false;
  const style = getComputedStyle(document.querySelector(".cards"));
  const columns = style.gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[key];
  const at = links.indexOf(document.activeElement);
  if (!step || (at < 0 && key !== "ArrowRight")) return false; // up and down still scroll
  const link = links[at < 0 ? 0 : at + step];
  link?.focus({ preventScroll: true });
  link?.closest(".card").scrollIntoView({ block: "nearest" });
  return true;
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const hasOwnArrows = event.target.matches("audio, video, [type=range]");
  if (hasOwnArrows ? !/^[a-z/]$/.test(event.key) : event.target.matches("input, select")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const control = document.querySelector(`[data-key~="${CSS.escape(event.key)}"]`);
  if (control?.matches("input")) control.select();
  else if (control) control.click();
  else if (!moveAmongCards(event.key)) return;
  event.preventDefault();
});

// Coming back from a sample, go on from its card.
addEventListener("load", () => document.querySelector(`:target ${CARD_LINKS}`)?.focus());

const slider = document.getElementById("step");

function markStep() {
  document.body.style.setProperty("--step", `${(100 * slider.value) / Math.max(slider.max, 1)}%`);
}

slider?.addEventListener("input", () => {
  const address = new URL(location);
  address.searchParams.set("step", slider.value);
  history.replaceState(null, "", address);
  document.getElementById("now").setAttribute("data-late", "");
  markStep();
  fillIn(0);
});

document.addEventListener("change", ({ target }) => target.matches("select") && target.form.submit());

// What is empty stays out of the address.
document.addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});

function explain(player) {
  const note = Object.assign(document.createElement("p"), { className: "note" });
  note.textContent = "This browser cannot play it. Download it, or try another browser.";
  player.replaceWith(note);
}

document.addEventListener("error", ({ target }) => target.matches("audio, video") && explain(target), true);
// A player's own buttons keep every key to themselves once they are clicked.
for (const type of ["play", "pause", "seeked", "volumechange"]) {
  document.addEventListener(type, ({ target }) => target === document.activeElement && (target.blur(), target.focus()), true);
}
for (const player of document.querySelectorAll("audio, video")) if (player.error) explain(player);

if (slider) markStep();
fillIn(PAUSE_MS);
