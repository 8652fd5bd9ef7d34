"""The field-interaction models by name."""

from shardrec.models.options import Entry, MLPOptions
from shardrec.models.ranking import collaborative_catalog, options

_HERE = "shardrec.models.ranking"

MODELS = {
    "lr": Entry(f"{_HERE}.lr:LR", "Richardson et al., 2007", options.LROptions),
    "fm": Entry(f"{_HERE}.fm:FM", "Rendle, 2010", options.FMOptions),
    "ffm": Entry(f"{_HERE}.ffm:FFM", "Juan et al., 2016", options.FFMOptions),
    "dnn": Entry(f"{_HERE}.dnn:DNN", "Covington et al., 2016", MLPOptions),
    "fnn": Entry(f"{_HERE}.fnn:FNN", "Zhang et al., 2016", options.FNNOptions, task="staged"),
    "ipnn": Entry(f"{_HERE}.pnn:IPNN", "Qu et al., 2016", options.IPNNOptions),
    "opnn": Entry(f"{_HERE}.pnn:OPNN", "Qu et al., 2016", options.OPNNOptions),
    "wide_deep": Entry(f"{_HERE}.wide_deep:WideDeep", "Cheng et al., 2016", MLPOptions),
    "deepfm": Entry(f"{_HERE}.deepfm:DeepFM", "Guo et al., 2017", MLPOptions),
    "nfm": Entry(f"{_HERE}.nfm:NFM", "He and Chua, 2017", options.NFMOptions),
    "afm": Entry(f"{_HERE}.afm:AFM", "Xiao et al., 2017", options.AFMOptions),
    "dcn": Entry(f"{_HERE}.dcn:DCN", "Wang et al., 2017", options.DCNOptions),
    "dcn_v2": Entry(f"{_HERE}.dcn_v2:DCNv2", "Wang et al., 2021", options.DCNv2Options),
    "deep_crossing": Entry(f"{_HERE}.deep_crossing:DeepCrossing", "Shan et al., 2016", options.DeepCrossingOptions),
    "xdeepfm": Entry(f"{_HERE}.xdeepfm:XDeepFM", "Lian et al., 2018", options.XDeepFMOptions),
    "autoint": Entry(f"{_HERE}.autoint:AutoInt", "Song et al., 2019", options.AutoIntOptions),
    "dlrm": Entry(f"{_HERE}.dlrm:DLRM", "Naumov et al., 2019", options.DLRMOptions),
    "non": Entry(f"{_HERE}.non:NON", "Luo et al., 2020", options.NONOptions),
} | collaborative_catalog.MODELS
