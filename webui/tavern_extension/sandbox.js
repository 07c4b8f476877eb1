// Runs SillyTavern's own code so that nothing else can see it, and nothing of it remains.
//
// A dry run changes variables and metadata, and it waits for the network. In here it waits for
// nothing but promises, so the browser runs no click, timer or save until all has been put back.
// A request is answered from earlier ones, or else noted, to be made after the run.

import { eventSource, getRequestHeaders } from '../../../../script.js';

// In turns of the queue of promises. A dry run takes some thousands.
const MOST_TURNS = 1_000_000;
// After a request with no answer, the other branches of the run get so many turns to end.
const LAST_TURNS = 1000;
const CHARACTERS_PER_TOKEN = 4;
const NEVER = () => new Promise(() => {});

export class Sandbox {
    #undo = [];
    #answers;
    #isStuck = false;
    // Each request of the run, by its key.
    asked = new Map();
    // Set once made-up token counts would land in a cache of the run's own.
    mayEstimate = false;

    constructor(answers) {
        this.#answers = answers;
    }

    afterwards(undo) {
        this.#undo.push(undo);
    }

    define(owner, key, descriptor) {
        const old = Object.getOwnPropertyDescriptor(owner, key);
        this.afterwards(() => old ? Object.defineProperty(owner, key, old) : delete owner[key]);
        Object.defineProperty(owner, key, { configurable: true, ...descriptor });
    }

    replace(owner, key, value) {
        this.define(owner, key, { value, writable: true });
    }

    // For an object that others hold on to: its values are replaced with copies.
    copyInPlace(object, copy) {
        const real = { ...object };
        const fill = values => {
            Object.keys(object).forEach(key => delete object[key]);
            Object.assign(object, values);
        };
        this.afterwards(() => fill(real));
        fill(Object.fromEntries(Object.entries(real).map(([key, value]) => [key, copy(value)])));
    }

    // `listeners` stand in for those of all extensions. Undefined if a request had no answer.
    async run(listeners, work) {
        let outcome = null;
        try {
            this.#isolate(listeners);
            work().then(value => { outcome = { value }; }, error => { outcome = { error }; });
            for (let turn = 0, left = LAST_TURNS; !outcome && turn < MOST_TURNS && left; turn++) {
                left -= this.#isStuck;
                await null;
            }
        } finally {
            this.#undo.reverse().forEach(undo => undo());
        }
        if (outcome?.error || !(outcome || this.#isStuck)) {
            throw outcome?.error ?? new Error('The dry run waits for something unknown.');
        }
        return [...this.asked.keys()].every(key => this.#answers.has(key)) ? outcome?.value : undefined;
    }

    #isolate(listeners) {
        const { ajax } = jQuery;
        let cleared;
        this.replace(eventSource, 'emit', async (event, ...details) => listeners[event]?.(...details));
        this.replace(window, 'fetch', (url, options) => this.#fetch(String(url), options));
        this.replace(jQuery, 'ajax', options => options.async === false ? ajax(options) : this.#count(options));
        // A save that is due must stay due, and under the timer that its owner knows.
        this.replace(window, 'clearTimeout', id => { cleared = id; });
        this.replace(window, 'setTimeout', () => cleared);
        // Other extensions' observers would run in here if the page changed.
        for (const name of ['addClass', 'removeClass', 'css', 'text']) {
            const real = jQuery.fn[name];
            this.replace(jQuery.fn, name, function (...values) {
                return values.length && document.contains(this[0] ?? null) ? this : real.apply(this, values);
            });
        }
        for (const owner of [toastr, console]) {
            for (const name of ['log', 'debug', 'info', 'success', 'warn', 'warning', 'error', 'trace']) {
                this.replace(owner, name, () => {});
            }
        }
    }

    #answer(url, method, body) {
        const key = JSON.stringify([url, body]);
        this.asked.set(key, { url, method, body });
        return this.#answers.get(key);
    }

    #fetch(url, { method = 'GET', body } = {}) {
        // A lorebook, or a file that is attached to a message.
        const onlyReads = url === '/api/worldinfo/get' || (method === 'GET' && url.startsWith('/user/files/'));
        const text = onlyReads ? this.#answer(url, method, body) : undefined;
        this.#isStuck ||= text === undefined;
        const response = { ok: true, text: async () => text, json: async () => JSON.parse(text) };
        return text === undefined ? NEVER() : Promise.resolve(response);
    }

    // An estimate lets the run go on, so that one run finds all the counts that it lacks.
    #count({ url, data, success }) {
        if (!(url.startsWith('/api/tokenizers/') && this.mayEstimate)) {
            this.#isStuck = true;
            return NEVER();
        }
        const text = this.#answer(url, 'POST', data);
        const estimate = Math.ceil(data.length / CHARACTERS_PER_TOKEN);
        const answer = text === undefined ? { count: estimate, token_count: estimate } : JSON.parse(text);
        success?.(answer);
        return Promise.resolve(answer);
    }

    // Makes the requests that had no answer. False if there were none.
    async fetchMissing() {
        const missing = [...this.asked].filter(([key]) => !this.#answers.has(key));
        await Promise.all(missing.map(async ([key, { url, method, body }]) => {
            const response = await fetch(url, { method, body, headers: getRequestHeaders() });
            const text = await response.text();
            // SillyTavern would give up on a tokenizer that has failed, for real prompts too.
            if (!response.ok || (url.startsWith('/api/tokenizers/') && !/count":\d/.test(text))) {
                throw new Error(`${url} failed.`);
            }
            this.#answers.set(key, text);
        }));
        return missing.length > 0;
    }
}
