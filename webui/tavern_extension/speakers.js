// Who in a group may answer first.

import { characters } from '../../../../script.js';
import { group_activation_strategy as strategies } from '../../../group-chats.js';
import { extractAllWords } from '../../../utils.js';

const MOST_SPEAKERS = 3;

function talkativeness(character) {
    return isNaN(character.talkativeness) ? 0.5 : Number(character.talkativeness);
}

function inNaturalOrder(members, typed) {
    for (const word of extractAllWords(typed)) {
        const named = members.find(member => extractAllWords(member.name).includes(word));
        if (named) {
            return [named];
        }
    }
    const talkative = members.filter(member => talkativeness(member) > 0);
    return (talkative.length ? talkative : members).sort((a, b) => talkativeness(b) - talkativeness(a));
}

function candidates(group, members, typed) {
    switch (Number(group.activation_strategy ?? strategies.NATURAL)) {
        case strategies.NATURAL:
            return inNaturalOrder(members, typed);
        case strategies.LIST:
            return members.slice(0, 1);
        default:
            return members;
    }
}

// The likeliest first.
export function firstSpeakers(group, typed) {
    const members = [...new Set(group.members)]
        .filter(avatar => !group.disabled_members.includes(avatar))
        .map(avatar => characters.find(character => character.avatar === avatar))
        .filter(Boolean);
    return candidates(group, members, typed).slice(0, MOST_SPEAKERS);
}
