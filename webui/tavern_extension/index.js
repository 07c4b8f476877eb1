// Tells Tapster the next request whenever the chat or the typed text changes.

import { characters, eventSource, event_types as events, is_send_press, this_chid } from '../../../../script.js';
import { is_group_generating } from '../../../group-chats.js';
import { connection } from './connection.js';
import { countLoreKeys, isFindable, nextRequests, retyped } from './next-request.js';

// Typing stalls during a dry run, so the runs get only a share of the time.
const SHARE_OF_TIME = 0.2;
const LEAST_INTERVAL_MS = 600;
const MOST_INTERVAL_MS = 2000;
// What follows the typed text moves with each letter, so it is read only at a pause, or on Send.
const PAUSE_MS = 1000;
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
let dueAt = 0;
let typedAt = 0;
// How many keys of lore the typed text held when the last run began.
let keysSeen = 0;
let lastTold = '';
// The last requests by speaker, with their server and the text that they were made for.
let known = null;
let hasForcedLore = false;

function schedule(delay) {
    isOutdated = true;
    clearTimeout(timer);
    timer = isRunning ? null : setTimeout(run, delay);
}

// Lore takes long to read, so a new key waits for nothing.
function scheduleForTyping() {
    const hasNewKey = countLoreKeys(textarea.value) > keysSeen;
    schedule(hasNewKey ? 0 : Math.min(dueAt, typedAt + PAUSE_MS) - performance.now());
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
    const startedAt = performance.now();
    [isRunning, isOutdated, keysSeen] = [true, false, countLoreKeys(textarea.value)];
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
        const interval = (performance.now() - startedAt) / SHARE_OF_TIME;
        dueAt = startedAt + Math.min(Math.max(interval, LEAST_INTERVAL_MS), MOST_INTERVAL_MS);
        isRunning = false;
        if (changes !== changesAtStart) {
            schedule(0);
        } else if (isOutdated) {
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
    const isTyping = performance.now() - typedAt < PAUSE_MS;
    const typing = isTyping && [typed, textarea.value].every(isFindable) ? textarea.value.trim() : undefined;
    isOutdated ||= isTyping;
    const text = JSON.stringify([requests, typing]);
    if (text !== lastTold) {
        lastTold = text;
        await server.tell(requests, typing);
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
textarea.addEventListener('input', () => {
    typedAt = performance.now();
    scheduleForTyping();
});
for (const event of CHANGES) {
    eventSource.on(event, () => {
        changes++;
        [known, lastTold, isResting] = [null, '', false];
        schedule(0);
    });
}
