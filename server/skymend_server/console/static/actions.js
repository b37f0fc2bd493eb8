// Operator actions. Those that are irreversible, or that change the drones' model, require confirmation.

import { fetchJson, h, setChildren } from "/assets/served.js";
import { $, formatAccuracy, formatCount, formatMessage } from "./components.js";
import { isMember } from "./fleet.js";

const dialog = $("dialog");
const MIN_COHORT_SIZE = Number(dialog.dataset.minCohortSize);
const VALIDITY_HOURS = { "1 hour": 1, "1 day": 24, "3 days": 72, "2 weeks": 336 };
const TOAST_DURATION_MS = 6000;
let toastTimer;

// Clear a closed dialog, so that an invitation does not remain in the DOM.
dialog.addEventListener("close", () => dialog.open || setChildren(dialog));

function openDialog(title, ...content) {
  setChildren(dialog, h("h2", { id: "dialog-title" }, title), content);
  if (!dialog.open) dialog.showModal();
  dialog.querySelector("[autofocus]").focus();
}

function showToast(message) {
  $("toast").textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => setChildren($("toast")), TOAST_DURATION_MS);
}

/** Open a form that passes its values to `onSubmit`. An error is shown inline, and the input is preserved. */
function openForm({ title, submitLabel, submitClass = "primary", focusCancel = true }, content, onSubmit) {
  const errorNotice = h("p", { class: "notice error", role: "alert", hidden: true });
  const submitButton = h("button", { class: submitClass }, submitLabel);
  const cancelButton = h("button", { type: "button", autofocus: focusCancel, onclick: () => dialog.close() }, "Cancel");
  function setPending(isPending) {
    submitButton.disabled = isPending;
    cancelButton.disabled = isPending;
    errorNotice.hidden = isPending;
    setChildren(submitButton, isPending ? "Working…" : submitLabel);
  }
  async function handleSubmit(event) {
    event.preventDefault();
    setPending(true);
    try {
      await onSubmit(Object.fromEntries(new FormData(form)));
      if (form.isConnected) dialog.close();
    } catch (error) {
      if (!form.isConnected) return showToast(error.message);
      setChildren(errorNotice, formatMessage(error.message));
      setPending(false);
      form.querySelector("[autofocus]").focus();
    }
  }
  const form = h(
    "form",
    { onsubmit: handleSubmit },
    content,
    errorNotice,
    h("div", { class: "buttons" }, cancelButton, submitButton),
  );
  openDialog(title, form);
}

const createNameInput = (attributes) =>
  h("input", {
    name: "name",
    required: true,
    autocomplete: "off",
    autocapitalize: "none",
    spellcheck: "false",
    autofocus: true,
    ...attributes,
  });

function showInvitation(name, invitation) {
  const textArea = h(
    "textarea",
    { readonly: true, rows: 4, "aria-label": "The invitation", onfocus: () => textArea.select() },
    invitation,
  );
  const copyInvitation = () =>
    navigator.clipboard.writeText(invitation).then(
      () => setChildren(copyButton, "Copied"),
      () => textArea.focus(),
    );
  const copyButton = h("button", { onclick: copyInvitation }, "Copy");
  const fileName = `${name}.invitation`;
  const href = `data:application/octet-stream,${encodeURIComponent(`${invitation}\n`)}`;
  openDialog(
    `The invitation for ${name}`,
    h("p", {}, "It is a secret, works once, and is shown only now. Give it to the drone's owner, who runs:"),
    h("p", {}, h("code", {}, `skymend drone join ${fileName}`)),
    textArea,
    h(
      "div",
      { class: "buttons" },
      h("button", { onclick: () => dialog.close() }, "Close"),
      copyButton,
      h("a", { class: "button primary", href, download: fileName, autofocus: true }, "Save as a file"),
    ),
  );
}

/** Return the click handlers for `page`, keyed by `data-action`. */
export function createActions(page) {
  async function postAction(action, body) {
    const response = await fetchJson(`/api/${action}`, body);
    page.refreshState();
    return response;
  }

  function selectVersion(version) {
    page.selectedVersion = Number(version);
    page.renderPage();
  }

  function startTraining() {
    const { training, models, privacy } = page.state;
    async function sendRequest() {
      page.trainingRequest = { handledCount: training.requests, latestVersion: models[0]?.version ?? 0 };
      page.renderPage();
      await postAction("train", {}).catch((error) => {
        page.trainingRequest = null;
        throw error;
      });
    }
    if (!privacy.enabled) return sendRequest().catch((error) => showToast(error.message));
    const remainingEpsilon = (privacy.epsilon_budget - privacy.epsilon_spent).toFixed(2);
    const warning = `Each run permanently spends part of the fleet's privacy budget, even if its model is not used. ε ${remainingEpsilon} of ${privacy.epsilon_budget} is left.`;
    openForm({ title: "Spend privacy on a run?", submitLabel: "Start training" }, h("p", {}, warning), sendRequest);
  }

  function inviteDrone(defaultName) {
    const fields = [
      h("label", {}, "Name", createNameInput({ value: defaultName, maxlength: 63, placeholder: "north-1" })),
      h(
        "label",
        {},
        "Valid for",
        h(
          "select",
          { name: "hours" },
          Object.entries(VALIDITY_HOURS).map(([label, hours]) =>
            h("option", { value: hours, selected: hours === 72 }, label),
          ),
        ),
      ),
      h("p", { class: "muted" }, "A new invitation invalidates any earlier one of the same name."),
    ];
    openForm({ title: "Invite a drone", submitLabel: "Invite", focusCancel: false }, fields, async (values) => {
      const name = values.name.trim();
      showInvitation(name, await postAction("invite", { name, hours: Number(values.hours) }));
    });
  }

  function revokeDrone(name) {
    const memberNames = page.state.drones.filter(isMember).map((drone) => drone.name);
    const isEnrolled = memberNames.includes(name);
    const { fingerprint } = page.state.drones.find((drone) => drone.name === name);
    const remainingCount = memberNames.length - 1;
    const consequences = isEnrolled
      ? [
          h(
            "p",
            {},
            "It is disconnected at once, and needs a new invitation to rejoin. It keeps the models that it has.",
          ),
          remainingCount < MIN_COHORT_SIZE &&
            h(
              "p",
              { class: "notice" },
              `That leaves ${formatCount(remainingCount, "drone")}, and training needs ${MIN_COHORT_SIZE}.`,
            ),
        ]
      : h("p", {}, "Nobody can join with it afterwards.");
    const labels = isEnrolled
      ? { title: `Revoke ${name}?`, submitLabel: "Revoke" }
      : { title: `Withdraw the invitation for ${name}?`, submitLabel: "Withdraw" };
    openForm({ ...labels, submitClass: "danger" }, consequences, async () => {
      await postAction("revoke", { name, fingerprint });
      showToast(isEnrolled ? `${name} is revoked.` : `The invitation for ${name} is withdrawn.`);
    });
  }

  function rollBackModel(value) {
    const version = Number(value);
    const model = page.state.models.find((candidate) => candidate.version === version);
    const consequences = [
      h(
        "p",
        {},
        `Connected drones get it at once, and the others when they reconnect. Model ${page.state.current_model} stays in the list.`,
      ),
      page.state.training.cancellable && h("p", {}, "The run in progress ends without a model."),
      version < page.state.current_model &&
        h("p", {}, "Training on the same batches will not replace it. A new batch may, so drop any batch that is at fault."),
      model.balanced_accuracy != null &&
        h("p", {}, `It scored ${formatAccuracy(model.scores)} when it was trained.`),
      !model.promoted && h("p", { class: "notice" }, `It was held back: ${model.note}.`),
    ];
    openForm({ title: `Make model ${version} current?`, submitLabel: "Make current" }, consequences, async () => {
      await postAction("rollback", { version });
      Object.assign(page, { selectedVersion: 0, trainingRequest: null });
      showToast(`Model ${version} is now current.`);
    });
  }

  function cancelRun() {
    const consequence = h("p", {}, "It ends without a model. Sealed batches are kept, and Start training begins again.");
    openForm({ title: "Cancel the run?", submitLabel: "End the run", submitClass: "danger" }, consequence, async () => {
      await postAction("cancel", {});
      showToast("The run is cancelled.");
    });
  }

  function addObject() {
    const fields = [
      h("label", {}, "Name", createNameInput({ placeholder: "fence", maxlength: 200 })),
      h("p", { class: "muted" }, "Every drone learns the name. Its images enter a batch once three drones hold some."),
    ];
    openForm({ title: "Add an object", submitLabel: "Add", focusCancel: false }, fields, async ({ name }) => {
      showToast(`The objects are ${(await postAction("objects", { name })).join(", ")}.`);
    });
  }

  function acceptBatch(value) {
    const { batch, note } = page.state.batches.find((candidate) => candidate.batch === Number(value));
    const consequences = [
      h("p", { class: "notice" }, `It is in quarantine: ${note}.`),
      h("p", {}, "The next run trains on it. That model is promoted only if it is no worse on every batch."),
    ];
    openForm({ title: `Accept batch ${batch}?`, submitLabel: "Accept" }, consequences, async () => {
      await postAction("accept", { batch });
      showToast(`Batch ${batch} is active.`);
    });
  }

  function dropBatch(value) {
    const record = page.state.batches.find((candidate) => candidate.batch === Number(value));
    const consequences = [
      h("p", {}, "Its totals are deleted permanently. Its images never enter another batch."),
      record.in_current_model &&
        h("p", { class: "notice" }, "The current model was trained on it. The next one loses what only this batch holds."),
    ];
    const labels = { title: `Drop batch ${record.batch}?`, submitLabel: "Drop", submitClass: "danger" };
    openForm(labels, consequences, async () => {
      await postAction("drop", { batch: record.batch });
      showToast(`Batch ${record.batch} is dropped.`);
    });
  }

  return {
    accept: acceptBatch,
    addObject,
    cancel: cancelRun,
    drop: dropBatch,
    select: selectVersion,
    train: startTraining,
    invite: inviteDrone,
    revoke: revokeDrone,
    rollback: rollBackModel,
  };
}
