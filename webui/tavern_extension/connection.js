// Reaches Tapster through SillyTavern's own server, which has the key and needs no CORS.

import { getRequestHeaders, main_api, online_status } from '../../../../script.js';
import { yaml } from '../../../../lib.js';
import { oai_settings } from '../../../openai.js';
import { getTextGenServer, textgenerationwebui_settings } from '../../../textgen-settings.js';

const TEXT_TYPES = ['koboldcpp', 'llamacpp', 'generic'];
// SillyTavern's server passes on no other field that bears on the prompt or on its cache.
const PLAIN_FIELDS = ['model', 'prompt', 'messages', 'max_tokens', 'temperature', 'seed'];

async function post(path, body) {
    const request = { method: 'POST', headers: getRequestHeaders(), body: JSON.stringify(body) };
    const response = await fetch(`/api/backends/${path}`, request);
    if (!response.ok) {
        throw new Error(`${path} answered ${response.status}.`);
    }
    return response.json();
}

function aheadAddress(address) {
    return `${address.replace(/\/+$/, '').replace(/\/v1$/, '')}/tapster/ahead`;
}

// SillyTavern's server logs each request down to its fourth level, so the text lies deeper.
function unlogged(requests, typing) {
    return { one_of: [[requests.map(request => ({ ...request, typing }))]] };
}

function picked(request, fields) {
    return Object.fromEntries(fields.map(field => [field, request[field]]));
}

function listsTapster(models) {
    return Array.isArray(models.data) && models.data.some(model => model.owned_by === 'tapster');
}

function requireTapster(answer) {
    if (typeof answer.accepted !== 'boolean') {
        throw new Error('The server refused the request.');
    }
}

function textConnection(api_type, address) {
    return {
        address,
        isTapster: () => post('text-completions/status', { api_type, api_server: address })
            .then(listsTapster),
        async tell(requests, typing) {
            const sent = requests.map(each => api_type === 'generic' ? picked(each, PLAIN_FIELDS) : each);
            const body = { api_type, api_server: aheadAddress(address), prompt: unlogged(sent, typing) };
            requireTapster(await post('text-completions/generate', body));
        },
    };
}

// What SillyTavern's server would make of the request.
async function asSent(request) {
    const sent = picked(request, [...PLAIN_FIELDS, 'tools', 'tool_choice']);
    if (request.custom_prompt_post_processing) {
        const body = { ...request, type: request.custom_prompt_post_processing };
        sent.messages = (await post('chat-completions/process', body)).messages;
    }
    if (request.model?.startsWith('koboldcpp/')) {
        sent.reasoning_effort = request.reasoning_effort;
    }
    Object.assign(sent, ...[yaml.parse(request.custom_include_body ?? '')].flat());
    for (const excluded of [yaml.parse(request.custom_exclude_body ?? '') ?? []].flat()) {
        const fields = typeof excluded === 'object' ? Object.keys(excluded) : [excluded];
        fields.forEach(field => delete sent[field]);
    }
    return sent;
}

function chatConnection(address) {
    const source = { chat_completion_source: 'custom' };
    const { custom_include_headers } = oai_settings;
    return {
        address,
        isTapster: () => post('chat-completions/status', { ...source, custom_url: address, custom_include_headers })
            .then(listsTapster),
        async tell(requests, typing) {
            requireTapster(await post('chat-completions/generate', {
                ...source,
                custom_url: `${aheadAddress(address)}/v1`,
                custom_include_headers: requests[0].custom_include_headers,
                messages: unlogged(await Promise.all(requests.map(asSent)), typing),
            }));
        },
    };
}

// Null unless SillyTavern is connected in a way that Tapster speaks.
export function connection() {
    const { type } = textgenerationwebui_settings;
    if (online_status === 'no_connection') {
        return null;
    }
    if (main_api === 'textgenerationwebui' && TEXT_TYPES.includes(type)) {
        return textConnection(type, getTextGenServer());
    }
    if (main_api === 'openai' && oai_settings.chat_completion_source === 'custom') {
        return chatConnection(oai_settings.custom_url);
    }
    return null;
}
