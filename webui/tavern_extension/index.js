// Tells Tapster the next request whenever the chat or the typed text changes.

import { characters, eventSource, event_types as events, is_send_press, this_chid } from '../../../../script.js';
import { is_group_generating } from '../../../group-chats.js';
import { connection } from './connection.js';
import { countLoreKeys, isFindable, nextRequests, retyped } from './next-request.js';

// Telling every letter would keep a slow machine from doing anything else.
const INTERVAL_MS = 1500;
// Typing stalls during a dry run, so the runs get only a share of the time.
const SHARE_OF_TIME = 0.3;
const MOST_REST_MS = 6000;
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
let startedAt = 0;
let dryRunDueAt = 0;
let typedAt = 0;
let lastTold = '';
let lastTyping;
// The last requests by speaker, with their server and the text that they were made for.
let known = null;
let hasForcedLore = false;

function schedule(delay) {
    isOutdated = true;
    clearTimeout(timer);
    timer = isRunning ? null : setTimeout(run, delay);
}

// Lore takes long to read, so a new key waits for nothing.
function hasNewKey() {
    return known !== null && countLoreKeys(textarea.value) > countLoreKeys(known.typed);
}

function isTyping() {
    return performance.now() - typedAt < PAUSE_MS;
}

function scheduleForTyping() {
    const dueAt = Math.min(startedAt + INTERVAL_MS, typedAt + PAUSE_MS);
    schedule(hasNewKey() ? 0 : dueAt - performance.now());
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
    // A run that begins during the typing is followed by one at the pause.
    [isRunning, isOutdated, startedAt] = [true, Boolean(server) && isTyping(), performance.now()];
    try {
        if (server && !verdicts.has(server.address)) {
            verdicts.set(server.address, await server.isTapster());
        }
        if (server && verdicts.get(server.address)) {
            await update(server, changesAtStart);
        }
    } catch (error) {
        verdicts.clear();
        known = null;
        isResting = changes === changesAtStart;
        console.warn('Tapster was not told the next prompt.', error);
    } finally {
        isRunning = false;
        if (changes !== changesAtStart) {
            schedule(0);
        } else if (isOutdated) {
            scheduleForTyping();
        }
    }
}

// Tapster reads the new words during the dry run, and hears of that only if it finds more.
async function update(server, changesAtStart) {
    const typed = textarea.value;
    const typing = isTyping() && isFindable(typed) ? typed.trim() : undefined;
    const canRetype = typing && known?.server.address === server.address && isFindable(known.typed) && !hasNewKey();
    if (canRetype) {
        await tell(server, knownFor(typed), typing);
    }
    if (!canRetype || performance.now() >= dryRunDueAt) {
        // A dry run would use up the lore that a script has forced into the next reply.
        const mayRun = () => !isBusy() && !hasForcedLore && connection()?.address === server.address;
        const bySpeaker = await nextRequests(typed, Boolean(typing), known, mayRun);
        const rest = Math.min((performance.now() - startedAt) / SHARE_OF_TIME, MOST_REST_MS);
        dryRunDueAt = typing ? startedAt + rest : 0;
        known = bySpeaker.size && mayRun() && changes === changesAtStart ? { server, typed, bySpeaker } : null;
        if (known) {
            await tell(server, knownFor(typed), typing);
        }
    }
}

function knownFor(typed) {
    const again = requests => requests.map(request => retyped(request, known.typed, typed));
    return new Map([...known.bySpeaker].map(([speaker, requests]) => [speaker, again(requests)]));
}

async function tell(server, bySpeaker, typing) {
    const lists = [...bySpeaker.values()];
    const requests = [...lists.map(([now]) => now), ...lists.flatMap(([, ...soon]) => soon)];
    const text = JSON.stringify([requests, typing]);
    if (text !== lastTold) {
        [lastTold, lastTyping] = [text, typing];
        await server.tell(requests, typing);
    }
}

// SillyTavern now knows the speaker, and has yet to save the chat and assemble the prompt.
function tellOnSend() {
    const typed = textarea.value;
    const requests = known && knownFor(typed).get(characters[this_chid]?.avatar);
    if (requests && typed && connection()?.address === known.server.address) {
        // Of two prompts only one will come, so neither is read further than it has been.
        const typing = requests.length > 1 ? lastTyping : undefined;
        // Send must not wait for it, and will show any fault itself.
        known.server.tell(requests, typing).catch(() => {});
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
