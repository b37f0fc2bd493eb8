"""The sentences that qualify a repair plan. The report and the workbook both lead with them."""

from collections.abc import Sequence

from skymend_client.inspection.outputs.wording import format_cost, format_count, is_suspected
from skymend_client.inspection.results.assessment import format_assessed_fraction
from skymend_client.inspection.results.regions import check_region_positions
from skymend_client.inspection.results.repair_plan import RepairPlan
from skymend_common.utils.errors import InputError


def describe_findings(plan: RepairPlan, assessed_fraction: float) -> str:
    percentage = format_assessed_fraction(assessed_fraction)
    if plan.defects:
        listed = f"{format_count(len(plan.defects), 'defect')} {'is' if len(plan.defects) == 1 else 'are'} listed"
        headline = f"{listed}, and {percentage} of the ground seen was assessed."
    elif not assessed_fraction:
        return "Not assessed: none of the ground seen got a damage verdict, so nothing is known of its condition."
    elif plan.inspection.defects:
        headline = f"Every finding in the {percentage} of the ground that was assessed was rejected in review."
    else:
        headline = f"No damage was found in the {percentage} of the ground that was assessed."
    return f"{headline} The rest got no damage verdict." if 0 < assessed_fraction < 1 else headline


def list_caveats(plan: RepairPlan) -> Sequence[str]:
    """Return what a reader must know before using the totals, apart from the inspection's own notes."""
    inspection = plan.inspection
    caveats = [] if inspection.complete else ["This inspection is incomplete."]
    if suspected := [defect for defect in plan.defects if is_suspected(defect)]:
        caveats.append(
            f"Only suspected: {len(suspected):,} of {format_count(len(plan.defects), 'defect')}. A model without "
            "labels of damage found them unusual for their surface, which may be harmless. Confirm them in "
            "`skymend review` before you budget."
        )
        if suspected_cost := sum(defect.cost or 0 for defect in suspected):
            caveats[-1] += f" They account for {format_cost(suspected_cost, inspection.currency)} of the cost."
    if unlocated_count := sum(not defect.located for defect in plan.defects):
        caveats.append(
            f"Without a position, and so without metres: {format_count(unlocated_count, 'defect')}. Sizes are in "
            "pixels, and severity assumes a scale."
        )
    if unreviewed_cost := sum(defect.cost or 0 for defect in plan.defects if defect.review == "unreviewed"):
        caveats.append(
            f"Of the cost, {format_cost(unreviewed_cost, inspection.currency)} rests on findings that nobody has "
            "checked, and some of those may be false."
        )
    if inspection.prices and plan.unpriced_count:
        caveats.append(
            f"The cost leaves out {format_count(plan.unpriced_count, 'defect')} with no price or no quantity."
        )
    if inspection.regions and inspection.frame:
        try:  # A stream has no position when its regions are read, and release 0.2.0 did not check them.
            check_region_positions("The regions file", inspection.regions, inspection.frame)
        except InputError as error:
            caveats.append(f"{error}.")
    return caveats
