// Opens dialogs so that Back closes them, as a phone's user expects.
//
// While a dialog is open, the history ends in an entry that stands for it. The entry stays
// when the dialog is closed some other way, because going back is asynchronous and could
// undo the operator's next click. The next dialog reuses it, and Back passes over it.

const onDialogEntry = () => history.state === 'dialog';
const topmost = () => [...document.querySelectorAll('dialog[open]')].at(-1);

let entryURL = onDialogEntry() && location.href;

function addEntry() {
  if (!onDialogEntry()) history.pushState('dialog', '');
  entryURL = location.href;
}

export function show(dialog) {
  dialog.showModal();
  addEntry();
}

export function closeAll() {
  while (topmost()) topmost().close();
}

addEventListener('popstate', () => {
  const wentBack = entryURL === location.href && !onDialogEntry();
  entryURL = onDialogEntry() && location.href;
  if (topmost()) topmost().close();
  else if (wentBack) history.back();
  if (topmost()) addEntry();
});

for (const button of document.querySelectorAll('[data-close]')) button.onclick = () => button.closest('dialog').close();
