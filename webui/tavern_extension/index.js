// Tells Tapster the next request whenever the chat or the typed text changes.

import { characters, eventSource, event_types as events, is_send_press, this_chid } from '../../../../script.js';
import { is_group_generating } from '../../../group-chats.js';
import { connection } from './connection.js';
import { nextRequests, retyped } from './next-request.js';

// Telling every letter would keep a slow machine from doing anything else.
const INTERVAL_MS = 600;
const RETRY_MS = 100;
const CHANGES = [
    events.APP_READY,
    events.ONLINE_STATUS_CHANGED,
    events.CHAT_CHANGED,
    events.GROUP_UPDATED,
    events.MESSAGE_SENT,
    events.MESSAGE_UPDATED,
    events.MESSAGE_DELETED,
    events.MESSAGE_SWIPED,
    events.GENERATION_ENDED,
];

const textarea = document.getElementById('send_textarea');
// Whether the server is Tapster, by its address.
const verdicts = new Map();
// After a failure it rests until something other than the typed text changes.
let isResting = false;
let changes = 0;
let timer = null;
let isRunning = false;
let isOutdated = false;
let startedAt = 0;
let lastTold = '';
// The last requests by speaker, with their server and the text that they were made for.
let known = null;
let hasForcedLore = false;

function schedule(delay) {
    isOutdated = true;
    clearTimeout(timer);
    timer = isRunning ? null : setTimeout(run, delay);
}

function scheduleForTyping() {
    schedule(startedAt + INTERVAL_MS - performance.now());
}

function isBusy() {
    return Boolean(is_send_press || is_group_generating || document.body.dataset.generating);
}

async function run() {
    if (isBusy()) {
        return schedule(RETRY_MS);
    }
    const server = isResting ? null : connection();
    const changesAtStart = changes;
    [isRunning, isOutdated, startedAt] = [true, false, performance.now()];
    try {
        if (server && !verdicts.has(server.address)) {
            verdicts.set(server.address, await server.isTapster());
        }
        if (server && verdicts.get(server.address)) {
            await tell(server, changesAtStart);
        }
    } catch (error) {
        verdicts.clear();
        isResting = changes === changesAtStart;
        console.warn('Tapster was not told the next prompt.', error);
    } finally {
        isRunning = false;
        if (isOutdated) {
            scheduleForTyping();
        }
    }
}

async function tell(server, changesAtStart) {
    // A dry run would use up the lore that a script has forced into the next reply.
    const mayRun = () => !isBusy() && !hasForcedLore && connection()?.address === server.address;
    const typed = textarea.value;
    const bySpeaker = await nextRequests(typed, mayRun);
    if (!bySpeaker.size || !mayRun() || changes !== changesAtStart) {
        return;
    }
    known = { server, typed, bySpeaker };
    const requests = [...bySpeaker.values()].map(request => retyped(request, typed, textarea.value));
    const text = JSON.stringify(requests);
    if (text !== lastTold) {
        lastTold = text;
        await server.tell(requests);
    }
}

// SillyTavern now knows the speaker, and has yet to save the chat and assemble the prompt.
function tellOnSend() {
    const request = known?.bySpeaker.get(characters[this_chid]?.avatar);
    if (request && textarea.value && connection()?.address === known.server.address) {
        // Send must not wait for it, and will show any fault itself.
        known.server.tell([retyped(request, known.typed, textarea.value)]).catch(() => {});
        known = null;
    }
}

eventSource.on(events.GENERATION_STARTED, (type, _, isDryRun) => {
    if ((type ?? 'normal') === 'normal' && !isDryRun) {
        tellOnSend();
    }
});
eventSource.on(events.WORLDINFO_FORCE_ACTIVATE, () => { hasForcedLore = true; });
eventSource.on(events.GENERATE_AFTER_DATA, () => { hasForcedLore = false; });
eventSource.on(events.ONLINE_STATUS_CHANGED, () => verdicts.clear());
textarea.addEventListener('input', scheduleForTyping);
for (const event of CHANGES) {
    eventSource.on(event, () => {
        changes++;
        [known, lastTold, isResting] = [null, '', false];
        schedule(0);
    });
}
