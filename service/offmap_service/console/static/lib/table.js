// A table whose rows are kept between updates. Its caller filters and sorts.
import { arrange, h, refill, setText } from "lib/dom.js";
import { button } from "lib/parts.js";

export const PAGE_ROWS = 100;

/**
 * A column is {title, kind?, value(item), cell?(value), sort?, descending?}. A cell is drawn again only when its
 * value changes. `order` is {sort, descending}; a press on a header passes a new one to `onsort`.
 */
export function table({ label, columns, key, order = {}, onsort, onmore }) {
  let rows = new Map();
  const body = h("tbody", { onclick: followRow });
  const headers = columns.map((column) =>
    h(
      "th",
      { scope: "col", class: column.kind },
      column.sort ? button(column.title, () => sortBy(column), "sorter") : column.title,
    ),
  );
  const more = button("", onmore, "more");
  const element = h(
    ".table",
    { hidden: true },
    h("table", { "aria-label": label }, h("thead", h("tr", headers)), body),
    more,
  );

  function sortBy({ sort, descending = false }) {
    order = { sort, descending: order.sort === sort ? !order.descending : descending };
    onsort(order);
  }

  function rowOf(item) {
    const row = rows.get(key(item)) ?? h("tr", columns.map(emptyCell));
    columns.forEach((column, index) => refill(row.cells[index], column.value(item), column.cell ?? String));
    return [key(item), row];
  }

  /** `total` counts the items that `onmore` can add, too. */
  function show(items, total = items.length) {
    rows = new Map(items.map(rowOf));
    arrange(body, [...rows.values()]);
    const direction = order.descending ? "descending" : "ascending";
    columns.forEach(({ sort }, index) => (headers[index].ariaSort = sort && sort === order.sort ? direction : null));
    element.hidden = !items.length;
    more.hidden = total <= items.length;
    setText(more, `Show more (${(total - items.length).toLocaleString("en")} left)`);
  }

  return { element, show };
}

const emptyCell = (column) => h("td", { class: column.kind });

function followRow({ target }) {
  if (target.closest("a, button, label") || !getSelection().isCollapsed) return;
  target.closest("tr")?.querySelector("a")?.click();
}
