"""Built-in texts, each set a few hundred varied tokens."""

# On these, integer formats learn each channel's range.
SAMPLE_TEXTS = (
    "The harbour was rebuilt between 1887 and 1902, after a storm had destroyed the northern wall. "
    "It now handles about 4.5 million tonnes of freight a year, mostly timber and grain, and the "
    "town council has proposed a second terminal (the first opened in 1964) for passenger ferries.",
    "Cells release energy by breaking down glucose, and the rate depends on both temperature and "
    "the supply of oxygen. In a trial of 240 patients, those given the new drug recovered sooner, "
    "although the difference was not significant. Further research is needed.",
    "She told reporters on Tuesday that the government would not raise taxes, but shares fell 3% "
    'anyway. "We have been here before," said Michael Okafor, '
    "who coached the team for two seasons.",
    "A woman is slicing an onion while two dogs play in the garden.",
    "Who wrote the first novel to win the prize, and why was it banned?",
    "i really wanted to love this film , but it 's slow , silly and far too long .",
    "Great phone, fast delivery, and the battery lasts all day. Thank you!",
    "how do I reset my password",
    "TypeError: cannot read property 'length' of undefined at parse(config.js:42)",
    "Der Zug nach München fährt heute später ab. Nous avons mangé près de la gare.",
    "Мы долго гуляли по городу. 今天的天气很好。明日は雨が降るでしょう。",
    "Yes.",
    "",
)

# On these, a conversion's error is measured.
HELD_OUT_TEXTS = (
    "Glaciers move because the weight of the ice above deforms the ice below. The fastest, in "
    "western Greenland, advance more than forty metres a day in summer.",
    "The committee met on 14 March and agreed to postpone the vote until after the audit.",
    "Add the lentils and stock, bring to the boil, and simmer for twenty minutes.",
    "Maria Lindqvist left Volvo in 2011 to start a bicycle workshop in Lisbon.",
    "Three boys are jumping off a wooden pier into the lake.",
    "What causes the northern lights?",
    "cheap flights from denver to tokyo",
    "The room was noisy and the staff did not seem to care. We will not be back.",
    "a warm , funny and quietly moving picture about growing old .",
    "The function returns null when the key is absent, so check the result before using it.",
    "My parcel still hasn't arrived, and the tracking page says it was delivered on Friday.",
    "El museo cierra los lunes, pero el jardín permanece abierto todo el año.",
)
