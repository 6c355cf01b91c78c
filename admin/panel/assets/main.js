// Starts the panel, and shows the view that the URL's fragment names.

import { $ } from './dom.js';
import { lockedOut, onChange, refresh, state } from './state.js';
import { drawGate } from './gate.js';
import { drawNotices } from './health.js';
import { drawOverview } from './overview.js';
import { drawRules } from './rules.js';
import { drawTiers } from './tiers.js';
import './find.js';

const views = new Map([['overview', drawOverview], ['rules', drawRules], ['tiers', drawTiers]]);

function draw() {
  drawGate();
  if (lockedOut() || !state.activity) return;
  const name = views.has(location.hash.slice(1)) ? location.hash.slice(1) : 'overview';
  for (const section of document.querySelectorAll('[data-view]')) section.hidden = section.dataset.view !== name;
  for (const link of $('app').querySelectorAll('nav a')) link.ariaCurrent = link.hash === `#${name}` ? 'page' : null;
  drawNotices();
  views.get(name)();
}

addEventListener('hashchange', draw);
document.addEventListener('visibilitychange', () => document.hidden || refresh());
onChange(draw);
refresh();
