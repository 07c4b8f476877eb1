"""Works out the settings in force.

From the weakest to the strongest, they come from the API's defaults, the model's defaults, the
preset's defaults, the request, and the preset's own values.
"""

from tapster.presets.building.macros import expand
from tapster.presets.building.scene import Scene
from tapster.presets.building.selection import Selection
from tapster.presets.files.library import Preset
from tapster.presets.request import Request
from tapster.presets.settings.forms import Json
from tapster.presets.settings.values import RequestSettings


def settings_in_force(
    request: Request, model_defaults: Json, selection: Selection
) -> RequestSettings:
    settings = request.settings
    if model_defaults:
        variables = model_defaults.get("template_variables", {}) | settings.template_variables
        values = _unsent(model_defaults, request) | {"template_variables": variables}
        settings = settings.overlaid(values)
    if selection.preset:
        values = _preset_values(request, settings, selection.preset, selection.scene)
        settings = settings.overlaid(values)
    return settings


def _unsent(defaults: Json, request: Request) -> Json:
    return {name: value for name, value in defaults.items() if name not in request.given}


def _preset_values(request: Request, below: RequestSettings, preset: Preset, scene: Scene) -> Json:
    values = _unsent(preset.defaults, request) | preset.overrides
    # Stops and bans add up: the frontend's own are still needed.
    bans = (*below.sampling.banned_phrases, *values.get("banned_phrases", ()))
    format_stops = preset.format.stop if preset.format and request.messages else ()
    stops = (*below.stop, *values.get("stop", ()), *preset.character.stop, *format_stops)
    names = [scene.names]
    if scene.impersonation is not None:
        names.append({"char": scene.user, "user": scene.char})
    expanded = [expand(stop, pair) for pair in names for stop in stops]
    silent = scene.group if scene.impersonation is not None else scene.others
    expanded += [f"\n{name}:" for name in silent]
    return values | {"stop": list(dict.fromkeys(filter(None, expanded))), "banned_phrases": bans}
