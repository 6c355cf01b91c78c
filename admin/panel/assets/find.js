// Looks a client up by what the operator types.

import { openClient } from './client.js';
import { $, option, render } from './dom.js';
import { looksLikeAddress } from './format.js';
import { closeAll } from './modal.js';
import { lastRefused } from './refused.js';
import { onChange, state } from './state.js';

const text = $('find-text');
const kind = $('find-kind');
let chosen = false; // whether the operator has said which kind it is

// An address pasted from a log may have a port or brackets. As an address it is told
// so, whereas as a key it would be blocked to no effect.
const host = (typed) => typed.replace(/^\[(.*)\](?::\d+)?$|^([^:]*):\d+$/, '$1$2');

kind.onchange = () => (chosen = true);
text.oninput = () => {
  const typed = text.value.trim();
  if (!chosen) kind.value = looksLikeAddress(host(typed)) && !lastRefused({ key: typed }) ? 'address' : 'key';
};

$('find').onsubmit = (event) => {
  event.preventDefault();
  chosen = false;
  // Closing the drawer gives the focus back, and in the field a slash would be typed.
  $('find-button').focus();
  const [field, per] = kind.value.split(':');
  openClient({ [field]: text.value.trim(), ...(per && { per }) });
};

onChange(() => render(kind, option('key', 'Key'), option('address', 'Address'), (state.rules?.subjects ?? []).map((name) => option(`value:${name}`, name))));

addEventListener('keydown', (event) => {
  if (event.key !== '/' || event.target.closest('input:not([type=checkbox]), #editor, #confirm')) return;
  event.preventDefault();
  closeAll();
  text.focus();
  text.select();
});
