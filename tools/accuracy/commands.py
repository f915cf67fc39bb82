"""Home commands and the JSON that each should become. Both are model-written."""

from typing import Any

CHOICES = {
    "action": ["turn_on", "turn_off", "open", "close", "lock", "unlock", "set"],
    "device": ["light", "fan", "heater", "tv", "speaker", "blinds", "window", "door"],
    "room": ["kitchen", "bedroom", "bathroom", "living_room", "office", "garage", "hallway"],
}
SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {
        **{name: {"enum": values} for name, values in CHOICES.items()},
        "value": {"type": ["integer", "null"], "minimum": 0, "maximum": 100},
    },
    "required": [*CHOICES, "value"],
}

_TABLE = """
Turn on the kitchen light. | turn_on light kitchen
Switch the bedroom fan on | turn_on fan bedroom
bathroom heater on | turn_on heater bathroom
Could you put the TV on in the living room? | turn_on tv living_room
Power up the office speaker. | turn_on speaker office
I need the garage light on. | turn_on light garage
Lights on in the hallway, please. | turn_on light hallway
Start the fan in the kitchen. | turn_on fan kitchen
It's freezing in the office, get the heater going. | turn_on heater office
Switch on the television in the bedroom. | turn_on tv bedroom
It's too dark in the bathroom, light please. | turn_on light bathroom
Activate the garage heater. | turn_on heater garage
um, can you like turn the living room lamp on | turn_on light living_room
TURN ON THE OFFICE FAN | turn_on fan office
In the kitchen, switch on the speaker. | turn_on speaker kitchen
Fire up the hallway radiator. | turn_on heater hallway
turn on teh bedroom ligth | turn_on light bedroom
Enciende la luz de la cocina. | turn_on light kitchen
The lounge is stuffy, so run the fan. | turn_on fan living_room
Would you mind switching the study light on? | turn_on light office
Turn off the bedroom light. | turn_off light bedroom
Switch the kitchen fan off | turn_off fan kitchen
office heater off | turn_off heater office
Please shut off the living room TV. | turn_off tv living_room
Power down the bathroom speaker. | turn_off speaker bathroom
Kill the lights in the garage. | turn_off light garage
I left the hallway light on, turn it off. | turn_off light hallway
Stop the fan in the bathroom. | turn_off fan bathroom
The bedroom is warm enough, so switch the heater off. | turn_off heater bedroom
Nobody is watching the kitchen television, turn it off. | turn_off tv kitchen
Lights out in the office. | turn_off light office
Deactivate the garage fan. | turn_off fan garage
hey uh turn the lounge speaker off thanks | turn_off speaker living_room
TURN OFF THE HALLWAY HEATER | turn_off heater hallway
In the bedroom, switch off the TV. | turn_off tv bedroom
swich off the bathrom light | turn_off light bathroom
Schalte das Licht in der Küche aus. | turn_off light kitchen
Cut the power to the living room heater. | turn_off heater living_room
Can the office fan go off now? | turn_off fan office
We're done in the garage, speaker off. | turn_off speaker garage
Open the bedroom blinds. | open blinds bedroom
Open the garage door | open door garage
kitchen window open | open window kitchen
Could you open the window in the bathroom? | open window bathroom
Raise the blinds in the office. | open blinds office
Let some air in through the living room window. | open window living_room
I'm nearly home, open up the garage door. | open door garage
Open the door to the hallway, please. | open door hallway
Pull up the kitchen shades. | open blinds kitchen
Crack the bedroom window open. | open window bedroom
OPEN THE OFFICE DOOR | open door office
Ouvre la fenêtre de la cuisine. | open window kitchen
In the lounge, open the blinds. | open blinds living_room
It smells of paint in the garage, open a window. | open window garage
opne the hallway window | open window hallway
Close the living room blinds. | close blinds living_room
Shut the garage door | close door garage
bedroom window closed please | close window bedroom
It's raining, close the kitchen window. | close window kitchen
Lower the blinds in the bathroom. | close blinds bathroom
Would you shut the office door? | close door office
There's a draught from the hallway window, shut it. | close window hallway
Pull down the bedroom shades. | close blinds bedroom
Close the door of the bathroom. | close door bathroom
CLOSE THE OFFICE WINDOW | close window office
Cierra la puerta del garaje. | close door garage
The sun is in my eyes, close the office blinds. | close blinds office
In the kitchen, shut the door. | close door kitchen
Don't leave the garage window open, close it. | close window garage
clsoe the lounge window | close window living_room
Lock the garage door. | lock door garage
lock office door | lock door office
Make sure the kitchen door is locked. | lock door kitchen
Please lock the bedroom window. | lock window bedroom
Bolt the hallway door. | lock door hallway
I want privacy, lock the bathroom door. | lock door bathroom
We're going out, so lock the living room window. | lock window living_room
Could you put the lock on the bedroom door? | lock door bedroom
LOCK THE KITCHEN WINDOW | lock window kitchen
In the garage, lock the window. | lock window garage
Unlock the garage door. | unlock door garage
unlock bathroom door | unlock door bathroom
The cleaner is here, unlock the kitchen door. | unlock door kitchen
Please unlock the office window. | unlock window office
Release the lock on the hallway door. | unlock door hallway
Can you unlock the door to the bedroom? | unlock door bedroom
I need the living room door unlocked. | unlock door living_room
UNLOCK THE OFFICE DOOR | unlock door office
In the bedroom, unlock the window. | unlock window bedroom
unlok the kitchen window | unlock window kitchen
Set the kitchen light to 40 percent. | set light kitchen 40
Set the bedroom heater to 19 degrees. | set heater bedroom 19
Dim the living room lights to 10%. | set light living_room 10
office fan speed 3 | set fan office 3
Put the bathroom speaker at volume 25. | set speaker bathroom 25
Change the living room TV volume to 12. | set tv living_room 12
Hallway light to 100 | set light hallway 100
Make the garage heater 8 degrees. | set heater garage 8
Set the bedroom fan to level 1. | set fan bedroom 1
Set the office blinds to 50 percent. | set blinds office 50
Set the bathroom light to seventy percent. | set light bathroom 70
Adjust the kitchen speaker to 35. | set speaker kitchen 35
I'd like the office heater at 21. | set heater office 21
Bring the bedroom light down to 5 percent. | set light bedroom 5
SET THE GARAGE FAN TO 2 | set fan garage 2
Set the lounge heater to twenty-two degrees. | set heater living_room 22
Set the hallway speaker volume to 0. | set speaker hallway 0
Brightness 85 for the office lamp. | set light office 85
Could the bedroom TV be at volume 15? | set tv bedroom 15
Kitchen blinds at 75%. | set blinds kitchen 75
Pon la luz del baño al 60 por ciento. | set light bathroom 60
Raise the bathroom heater to 24 degrees. | set heater bathroom 24
Set the living room fan to speed four. | set fan living_room 4
In the garage, set the light to 90. | set light garage 90
Lower the office speaker to 18. | set speaker office 18
set hallway heater 17 | set heater hallway 17
The kitchen TV is too loud, set it to 9. | set tv kitchen 9
Change the bedroom blinds from 20 to 80 percent. | set blinds bedroom 80
Set the kitchen fan to 10. | set fan kitchen 10
Set the living room speaker to 55, please. | set speaker living_room 55
"""


def _labelled(line: str) -> tuple[str, dict[str, Any]]:
    command, label = line.split(" | ")
    action, device, room, *value = label.split()
    return command, {
        "action": action,
        "device": device,
        "room": room,
        "value": int(value[0]) if value else None,
    }


COMMANDS = dict(map(_labelled, _TABLE.strip().splitlines()))
