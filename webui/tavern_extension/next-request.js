// Has SillyTavern assemble the request that Send would make.

import * as script from '../../../../script.js';
import { extension_settings } from '../../../extensions.js';
import { getRegexedString, regex_placement } from '../../regex/engine.js';
import { groups, selected_group } from '../../../group-chats.js';
import * as openai from '../../../openai.js';
import * as textgen from '../../../textgen-settings.js';
import { getStringHash } from '../../../utils.js';
import { Sandbox } from './sandbox.js';
import { firstSpeakers } from './speakers.js';

// Each run may find token counts that it lacks. Two runs are usual.
const MOST_RUNS = 6;
// Stands for the words that have not been typed yet.
const NOTHING_YET = '.';
// A shorter text might be found in the markup that follows it.
const FINDABLE_LETTERS = 12;
// About as many tokens as are typed from one dry run to the end of the next.
const MORE_WORDS = ' the'.repeat(10);
const SCRATCH_CHAT = 'Tapster dry run';

// The answers to the last runs' requests.
const answers = new Map();
let loreKeys = [];

// The requests that may come, by the avatar of each character who may answer first. None if they
// cannot be known now. `earlier` is the last result, with the text that it was made for.
export async function nextRequests(typed, isGrowing, earlier, mayRun) {
    const group = groups.find(each => each.id == selected_group);
    const speakers = group ? firstSpeakers(group, typed) : [script.characters[script.this_chid]];
    const chatId = script.getCurrentChatId();
    const mayGoOn = () => mayRun() && chatId && script.getCurrentChatId() === chatId && !sendsPictures();
    const requests = new Map();
    const used = new Set();
    for (const speaker of speakers) {
        const assemble = text => assembled(text, speaker, group, mayGoOn, used);
        const last = { typed: earlier?.typed ?? '', request: earlier?.bySpeaker.get(speaker?.avatar)?.[0] };
        requests.set(speaker?.avatar, isGrowing ? await nowAndSoon(typed, assemble, last) : [await assemble(typed)]);
    }
    // The others hold text that is no longer typed.
    [...answers.keys()].filter(key => !used.has(key)).forEach(key => answers.delete(key));
    return [...requests.values()].flat().every(Boolean) ? requests : new Map();
}

// The next few words may push an old message out, and no dry run may come between them and Send.
async function nowAndSoon(typed, assemble, last) {
    const longer = await assemble(typed + MORE_WORDS);
    const soonWith = text => longer && retyped(longer, typed + MORE_WORDS, text);
    const isAlike = (request, text) => request && JSON.stringify(soonWith(text)) === JSON.stringify(retyped(request, text, text));
    // What was so with fewer words, and will be so with more, is so now.
    if (isAlike(last.request, last.typed)) {
        return [soonWith(typed)];
    }
    const now = await assemble(typed);
    // A regex or a macro may have rewritten the text, which then cannot be taken out again.
    return soonWith(typed) === longer || isAlike(now, typed) ? [now] : [now, soonWith(typed)];
}

// Only a hint that lore may fire. The dry run decides.
export function countLoreKeys(typed) {
    const text = typed.toLowerCase();
    return loreKeys.filter(key => text.includes(key)).length;
}

export function isFindable(typed) {
    return typed.trim().length >= FINDABLE_LETTERS;
}

// Puts in what was typed since the request was made, which is far quicker than a new dry run.
export function retyped(request, before, now) {
    const old = before.trim();
    const holdsIt = text => typeof text === 'string' && isFindable(old) && text.includes(old);
    const changed = text => {
        const at = text.lastIndexOf(old);
        const written = text.startsWith(before.trimStart(), at) ? before.trimStart() : old;
        return text.slice(0, at) + now.trimStart() + text.slice(at + written.length);
    };
    const last = request.messages?.findLast(message => holdsIt(message.content));
    if (last) {
        const messages = request.messages.map(each => each === last ? { ...last, content: changed(last.content) } : each);
        return { ...request, messages };
    }
    return holdsIt(request.prompt) ? { ...request, prompt: changed(request.prompt) } : request;
}

// A dry run would wait for them to be decoded, and so could not stay in its sandbox.
function sendsPictures() {
    const hasMedia = message => message.extra?.media?.length;
    return script.main_api === 'openai' && openai.oai_settings.media_inlining && script.chat.some(hasMedia);
}

async function assembled(typed, speaker, group, mayGoOn, used) {
    for (let run = 0; run < MOST_RUNS; run++) {
        await ownTurn();
        if (!mayGoOn()) {
            break;
        }
        const sandbox = new Sandbox(answers);
        const request = await dryRun(sandbox, typed, speaker, group);
        sandbox.asked.forEach((_, key) => used.add(key));
        if (!await sandbox.fetchMissing()) {
            return request;
        }
    }
    return undefined;
}

// No other code may be waiting to run when a sandbox opens.
function ownTurn() {
    return new Promise(wake => setTimeout(wake));
}

function dryRun(sandbox, typed, speaker, group) {
    let data, completion;
    const listeners = {
        [script.event_types.GENERATE_AFTER_DATA]: assembledData => { data = assembledData; },
        [script.event_types.WORLDINFO_ENTRIES_LOADED]: books => {
            const entries = Object.values(books).flat();
            loreKeys = entries.flatMap(entry => entry.key ?? []).map(key => String(key).toLowerCase());
            applyTimedLore(entries);
        },
    };
    return sandbox.run(listeners, async () => {
        protectState(sandbox);
        useScratchTokenCache(sandbox, speaker, group);
        addTypedMessage(typed);
        if (group) {
            choose(speaker);
        }
        if (openai.promptManager) {
            sandbox.replace(openai.promptManager, 'setChatCompletion', made => { completion = made; });
            sandbox.replace(openai.promptManager, 'error', null);
        }
        // With a signal of its own, it leaves SillyTavern's alone.
        await script.Generate('normal', { signal: new AbortController().signal }, true);
        // While a chat is being opened, SillyTavern may assemble nothing.
        return script.main_api === 'openai' ? completion && chatRequest(completion) : data;
    });
}

function protectState(sandbox) {
    const { chat, this_chid, name2 } = script;
    const real = chat.slice();
    sandbox.afterwards(() => {
        chat.length = real.length;
        real.forEach((message, number) => { chat[number] = message; });
        script.setCharacterId(this_chid);
        script.setCharacterName(name2);
    });
    real.forEach((message, number) => { chat[number] = { ...message, extra: { ...message.extra } }; });
    // The rest of the metadata may be large, and is only read.
    sandbox.copyInPlace(script.chat_metadata, value => value);
    script.chat_metadata.variables = { ...script.chat_metadata.variables };
    script.chat_metadata.timedWorldInfo = structuredClone(script.chat_metadata.timedWorldInfo ?? {});
    sandbox.replace(extension_settings.variables, 'global', { ...extension_settings.variables.global });
    // A filter is a script, which may do anything.
    sandbox.copyInPlace(script.extension_prompts, prompt => ({ ...prompt, filter: null }));
    const banned = [...textgen.textgenerationwebui_banned_in_macros];
    sandbox.afterwards(() => textgen.textgenerationwebui_banned_in_macros.splice(0, Infinity, ...banned));
    // Lore that fires by chance then takes its likelier side, and the same one every time.
    sandbox.replace(Math, 'random', () => 0.5);
}

// SillyTavern stores each count under a hash of its text, in the browser and by the chat's name.
// Under this name it finds an object that every object inherits, and that it therefore never stores.
function useScratchTokenCache(sandbox, speaker, group) {
    const metadata = script.chat_metadata;
    metadata.chat_id_hash ??= getStringHash(metadata.main_chat ?? script.getCurrentChatId());
    const counts = {};
    sandbox.replace(group ?? speaker, group ? 'chat_id' : 'chat', SCRATCH_CHAT);
    sandbox.define(Object.prototype, SCRATCH_CHAT, {
        get() {
            sandbox.mayEstimate = true;
            return counts;
        },
    });
}

function addTypedMessage(typed) {
    const isMessage = typed && !typed.trim().startsWith('/');
    if (isMessage || !script.chat.at(-1)?.is_user) {
        const text = getRegexedString(isMessage ? typed : NOTHING_YET, regex_placement.USER_INPUT);
        const mes = script.substituteParams(text);
        script.chat.push({ name: script.name1, is_user: true, send_date: new Date().toISOString(), mes, extra: {} });
    }
}

// A group's dry run takes its first member and no name, and then asks who wrote the last message.
function choose(speaker) {
    Object.defineProperty(script.chat.at(-1), 'is_user', {
        get() {
            script.setCharacterId(speaker);
            script.setCharacterName(speaker.name);
            return true;
        },
    });
}

// A dry run ignores lore that is sticky or cooling down.
function applyTimedLore(entries) {
    const { sticky = {}, cooldown = {} } = script.chat_metadata.timedWorldInfo;
    const length = script.chat.filter(message => !message.is_system).length;
    const holds = effect => effect && length < effect.end && (length > effect.start || effect.protected);
    for (const entry of entries) {
        const key = `${entry.world}.${entry.uid}`;
        const hasJustEnded = entry.cooldown && sticky[key] && length >= sticky[key].end;
        if (entry.sticky && holds(sticky[key])) {
            Object.assign(entry, { constant: true, useProbability: false });
        } else if (entry.cooldown && (hasJustEnded || holds(cooldown[key]))) {
            entry.disable = true;
        }
    }
}

async function chatRequest(completion) {
    const settings = { ...openai.oai_settings, bias_preset_selected: null };
    if (settings.squash_system_messages) {
        await completion.squashSystemMessages();
    }
    const model = openai.getChatCompletionModel(settings);
    const made = await openai.createGenerationParameters(settings, model, 'normal', completion.getChat());
    return made.generate_data;
}
